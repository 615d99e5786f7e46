#!/bin/bash
# Installs, upgrades or removes the sensor as a service. An image runs it at first boot.
set -euo pipefail
umask 022

DEPLOY_DIRECTORY=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
PREFIX=/opt/shoutwatch
CONFIG_DIRECTORY=/etc/shoutwatch
SENSOR_STATE=/var/lib/shoutwatch
ALERTS_STATE=/var/lib/shoutwatch-alerts
TIMERS=(shoutwatch-connectivity.timer shoutwatch-wifi.timer)
SUPPORT_UNITS=(shoutwatch-configure.service "${TIMERS[@]}")
UNIT_DIRECTORY=/etc/systemd/system
# Mode, source under deploy/, and destination. `shoutwatch-tools image` parses this list too.
FILES=(
    "644 systemd/shoutwatch.service $UNIT_DIRECTORY/shoutwatch.service"
    "644 systemd/shoutwatch@.service $UNIT_DIRECTORY/shoutwatch@.service"
    "644 systemd/shoutwatch-cameras.service $UNIT_DIRECTORY/shoutwatch-cameras.service"
    "644 systemd/shoutwatch-alerts.service $UNIT_DIRECTORY/shoutwatch-alerts.service"
    "644 systemd/shoutwatch-configure.service $UNIT_DIRECTORY/shoutwatch-configure.service"
    "644 systemd/shoutwatch-connectivity.service $UNIT_DIRECTORY/shoutwatch-connectivity.service"
    "644 systemd/shoutwatch-connectivity.timer $UNIT_DIRECTORY/shoutwatch-connectivity.timer"
    "644 systemd/shoutwatch-wifi.service $UNIT_DIRECTORY/shoutwatch-wifi.service"
    "644 systemd/shoutwatch-wifi.timer $UNIT_DIRECTORY/shoutwatch-wifi.timer"
    "644 systemd/alsa-state.conf $UNIT_DIRECTORY/alsa-state.service.d/shoutwatch.conf"
    "644 systemd/watchdog.conf /etc/systemd/system.conf.d/10-shoutwatch.conf"
    "644 alsa/state-daemon.conf /etc/alsa/state-daemon.conf"
    "644 systemd/journald.conf /etc/systemd/journald.conf.d/shoutwatch.conf"
    "644 wifi-powersave.conf /etc/NetworkManager/conf.d/shoutwatch.conf"
    "755 shoutwatch.sh /usr/local/bin/shoutwatch"
    "440 sudoers /etc/sudoers.d/shoutwatch"
)

print_usage() {
    cat <<'END'
usage: sudo deploy/install.sh [--config FILE] [--model BUNDLE] [--packages DIR] [--no-sensor]
                              [--cameras]
       sudo deploy/install.sh --uninstall [--purge]

  --config FILE   the sensor's settings; without it, the current ones are kept
  --model BUNDLE  a bundle directory to install; without it, the current model is kept
  --force         install BUNDLE even if it records a regression against its base model
  --packages DIR  install without a network, from the packages that `shoutwatch-tools image` stages
  --no-sensor     disable shoutwatch.service, on a machine that runs only cameras or `alerts`
  --cameras       run every config in /etc/shoutwatch/cameras in shoutwatch-cameras.service,
                  which replaces any shoutwatch@NAME units
  --uninstall     remove the program, and keep config, voices, outbox, clips and models
  --purge         with --uninstall, remove those too, and the service's user
END
}

log_message() { echo "install.sh: $*" >&2; }
exit_with_error() { log_message "$1"; exit "${2:-1}"; }
is_systemd_running() { [ -d /run/systemd/system ]; }
is_unit_enabled() { systemctl --quiet is-enabled "$1" 2>/dev/null; }

parse_arguments() {
    config='' model='' packages='' force='' no_sensor='' cameras='' uninstall='' purge=''
    while [ $# -gt 0 ]; do
        case $1 in
        --config | --model | --packages)
            [ -e "${2:-}" ] || exit_with_error "$1 needs a path that exists, not '${2:-}'" 2
            printf -v "${1#--}" %s "$(realpath --no-symlinks -- "$2")"
            shift
            ;;
        --force) force=yes ;;
        --no-sensor) no_sensor=yes ;;
        --cameras) cameras=yes ;;
        --uninstall) uninstall=yes ;;
        --purge) purge=yes ;;
        -h | --help) print_usage; exit ;;
        *) print_usage >&2; exit_with_error "unknown option $1" 2 ;;
        esac
        shift
    done
    [ -z "$purge" ] || [ -n "$uninstall" ] || exit_with_error "--purge requires --uninstall" 2
}

# On other platforms pip finds no TFLite runtime, and reports that only after minutes. pip uses the
# kernel's architecture, which on a Pi 4 or 5 is aarch64 even under a 32-bit system.
check_platform() {
    local kernel python
    architecture=$(dpkg --print-architecture 2>/dev/null) || architecture='not Debian'
    kernel=$(uname -m)
    python=$(python3 -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null) ||
        python=missing
    case "$architecture $kernel $python" in
    "arm64 "*" 3.1"[1-4] | "amd64 "*" 3.1"[1-4]) ;;
    "armhf armv7l 3.11")
        [ -z "$packages" ] || exit_with_error "--packages needs a 64-bit system" 2
        ;;
    *) exit_with_error "this system is $architecture, with a $kernel kernel and Python $python.
shoutwatch needs 64-bit Raspberry Pi OS or Debian (arm64 or amd64), Bookworm or later, with Python
3.11 to 3.14. A 32-bit system must be Bookworm, with a 32-bit kernel (arm_64bit=0 in config.txt)." 2
        ;;
    esac
}

install_python_packages() {
    "$release/bin/python" -m pip install --quiet --no-cache-dir --disable-pip-version-check \
        --use-pep517 "$@"
}

install_debian_packages() {
    local statuses
    # A package that was removed but not purged is still listed, so its status must be read.
    statuses=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>&1) || true
    if grep --quiet --invert-match --line-regexp installed <<<"$statuses"; then
        apt-get update
        apt-get install --yes --no-install-recommends "$@"
    fi
}

install_from_checkout() {
    local checkout debian_packages=(python3-venv python3-dev libasound2-dev gcc libc6-dev)
    local venv_options=() pip_options=()
    checkout=$(dirname "$DEPLOY_DIRECTORY")
    [ -f "$checkout/pyproject.toml" ] ||
        exit_with_error "$checkout is not a checkout; run this from one, or give --packages" 2
    if [ "$architecture" = armhf ]; then
        # PyPI has no armv7l wheels of numpy, PyYAML and soxr. Debian supplies the first two, and
        # soxr is compiled. Nothing needs piwheels, whose wheels omit their shared libraries.
        debian_packages+=(python3-numpy python3-yaml g++ cmake make)
        venv_options=(--system-site-packages)
        pip_options=(--no-binary "soxr,pyalsaaudio" --only-binary av)
        # Four C++ compilers at once may exhaust the memory of a small board.
        export CMAKE_BUILD_PARALLEL_LEVEL=1
        log_message "soxr must be compiled, which is slow on a 32-bit board"
    fi
    install_debian_packages "${debian_packages[@]}"
    python3 -m venv "${venv_options[@]}" "$release"
    install_python_packages "${pip_options[@]}" "${checkout}[alsa,notify]"
}

# pyalsaaudio has no wheel. Its headers are unpacked, not installed: a -dev package requires one
# exact version of its library, which the image may not have.
install_from_packages() {
    local headers=$release/headers deb python library
    python3 -m venv "$release"
    install_python_packages --no-index --no-deps "$packages"/*.whl
    for deb in "$packages"/*.deb; do dpkg-deb --extract "$deb" "$headers"; done
    python=$(basename "$(readlink -f "$release/bin/python")")
    library=$(gcc -print-file-name=libasound.so.2)
    ln -s "$library" "$headers/libasound.so"
    CPATH=$headers/usr/include:$headers/usr/include/$python LIBRARY_PATH=$headers \
        install_python_packages --no-index --no-deps --no-build-isolation \
        "$packages"/pyalsaaudio-*.tar.gz
    rm -r "$headers"
}

# A new release is built and tested beside the running one, which a failure leaves untouched.
build_release() {
    mkdir -p "$PREFIX"
    release=$(mktemp -d "$PREFIX/release.XXXXXX")
    chmod 755 "$release"
    trap prune_releases EXIT
    log_message "installing the Python packages, which takes a few minutes"
    if [ -n "$packages" ]; then install_from_packages; else install_from_checkout; fi
    # The demo does not load these libraries.
    "$release/bin/python" -c 'import alsaaudio, apprise, av, paho.mqtt.client, soxr'
    "$release/bin/shoutwatch" demo >/dev/null
}

prune_releases() {
    local directory
    for directory in "$PREFIX"/release.*; do
        [ "$directory" -ef "$PREFIX/venv" ] || rm -rf "$directory"
    done
}

# The new release must accept the settings, old or new, before it replaces the running one.
apply_settings() {
    local config_path=$CONFIG_DIRECTORY/shoutwatch.toml
    id shoutwatch >/dev/null 2>&1 || useradd --system --user-group --groups audio \
        --home-dir "$SENSOR_STATE" --shell /usr/sbin/nologin shoutwatch
    install -d -m 700 -o shoutwatch -g shoutwatch \
        "$CONFIG_DIRECTORY"{,/cameras,/alerts} "$SENSOR_STATE"
    if [ -z "$config" ] && [ ! -e "$config_path" ]; then
        [ -n "$no_sensor" ] ||
            log_message "no --config: alerts go to the journal until $config_path names a broker"
        install -m 600 -o shoutwatch -g shoutwatch /dev/null "$config_path"
    fi
    check_camera_configs
    "$release/bin/python" -m shoutwatch.provisioning --file "${config:-$config_path}"
    if [ -n "$model" ]; then
        # The service's user may be unable to read the directory, so the bundle is piped.
        tar -C "$model" -c . | runuser -u shoutwatch -- \
            "$release/bin/shoutwatch" model install - --state "$SENSOR_STATE" ${force:+--force}
    fi
}

check_camera_configs() {
    local path
    for path in "$CONFIG_DIRECTORY"/cameras/*.toml; do
        [ -e "$path" ] || continue
        if [ -n "$cameras" ] || is_unit_enabled shoutwatch-cameras.service ||
            is_unit_enabled "shoutwatch@$(basename "$path" .toml)"; then
            "$release/bin/python" -m shoutwatch.provisioning --check "$path"
        fi
    done
}

disable_single_camera_units() { rm -f "$UNIT_DIRECTORY"/*.wants/shoutwatch@*.service; }

switch_to_release() {
    local entry mode source destination
    sync
    ln -sfn "$release" "$PREFIX/venv"
    for entry in "${FILES[@]}"; do
        read -r mode source destination <<<"$entry"
        install -D -m "$mode" "$DEPLOY_DIRECTORY/$source" "$destination"
    done
    enable_units
    sync
}

# An upgrade leaves shoutwatch.service enabled or disabled as it was. The support units are enabled
# last, so that an installation that a power cut interrupted does not count as a previous one.
enable_units() {
    if [ -n "$no_sensor" ]; then
        systemctl --quiet disable shoutwatch.service
    elif ! is_unit_enabled shoutwatch-configure.service; then
        systemctl --quiet enable shoutwatch.service
        sync
    fi
    if [ -n "$cameras" ]; then
        systemctl --quiet enable shoutwatch-cameras.service
        disable_single_camera_units
    fi
    systemctl --quiet enable "${SUPPORT_UNITS[@]}"
}

apply_system_settings() {
    local wireless_directory
    systemctl daemon-reload
    systemctl restart systemd-journald
    # NetworkManager applies the power setting when it next connects; iw applies it now.
    systemctl try-reload-or-restart NetworkManager 2>/dev/null || true
    for wireless_directory in /sys/class/net/*/wireless; do
        iw dev "$(basename "${wireless_directory%/*}")" set power_save off 2>/dev/null || true
    done
    # The daemon restores the mixer when it starts, so the current settings are stored first.
    { alsactl store && systemctl restart alsa-state; } 2>/dev/null || true
    systemctl restart "${TIMERS[@]}"
}

restart_cameras() {
    if [ -n "$cameras" ]; then
        systemctl stop 'shoutwatch@*'
        systemctl restart shoutwatch-cameras.service
    else
        # In one call, so that shoutwatch-cameras does not take over a camera whose unit restarts.
        systemctl try-restart shoutwatch-cameras.service 'shoutwatch@*'
    fi
}

# Every running service is restarted, because the previous release is about to be deleted.
restart_services() {
    local action=try-restart failed_units=''
    if is_unit_enabled shoutwatch.service; then action=restart; fi
    if [ -n "$no_sensor" ]; then action=stop; fi
    restart_cameras || failed_units+=" -u 'shoutwatch@*' -u shoutwatch-cameras"
    systemctl try-restart shoutwatch-alerts.service || failed_units+=' -u shoutwatch-alerts'
    systemctl "$action" shoutwatch.service || failed_units+=' -u shoutwatch'
    [ -z "$failed_units" ] || exit_with_error "a service did not start; see: journalctl$failed_units"
    if [ "$action" = restart ]; then
        log_message "the sensor is running; check it with: sudo shoutwatch doctor"
    else
        log_message "installed. shoutwatch.service is disabled, so no local microphone is monitored;
to change that, run: sudo systemctl enable --now shoutwatch"
    fi
}

remove_installation() {
    local entry unit units=(shoutwatch{,-cameras,-alerts}.service "${SUPPORT_UNITS[@]}")
    if is_systemd_running; then
        systemctl stop "${units[@]}" 'shoutwatch@*' alsa-state 2>/dev/null || true
    fi
    # One at a time, because an earlier release lacks some of the units.
    for unit in "${units[@]}"; do systemctl --quiet disable "$unit" 2>/dev/null || true; done
    disable_single_camera_units
    for entry in "${FILES[@]}"; do rm -f "${entry##* }"; done
    rm -rf "$PREFIX"
    if is_systemd_running; then systemctl daemon-reload; fi
    if [ -n "$purge" ]; then
        rm -rf "$CONFIG_DIRECTORY" "$SENSOR_STATE" "$ALERTS_STATE"
        if id shoutwatch >/dev/null 2>&1; then userdel shoutwatch; fi
    else
        log_message "kept $CONFIG_DIRECTORY and $SENSOR_STATE; --uninstall --purge removes them"
    fi
}

main() {
    parse_arguments "$@"
    [ -n "$uninstall" ] || check_platform
    [ "$(id -u)" = 0 ] || exit_with_error "run this with sudo" 2
    cd /
    if [ -n "$uninstall" ]; then
        remove_installation
        return
    fi
    if [ -n "$cameras" ] && ! compgen -G "$CONFIG_DIRECTORY/cameras/*.toml" >/dev/null; then
        exit_with_error "--cameras needs a config for each camera: $CONFIG_DIRECTORY/cameras/NAME.toml" 2
    fi
    build_release
    apply_settings
    switch_to_release
    if is_systemd_running; then
        apply_system_settings
        restart_services
    fi
}

# Tests source this file, to call single functions.
if [ "${BASH_SOURCE[0]}" = "$0" ]; then main "$@"; fi
