#!/bin/bash
# Installs the sensor from the files that `shoutwatch-tools image` staged, then removes them.
set -euo pipefail

SETUP_DIRECTORY=/var/lib/shoutwatch-setup
LOG_PATH=/boot/firmware/shoutwatch-install.txt # on the FAT partition, which any computer can read

# The stock image's first user has no password and no shell. It gets only the shell.
enable_ssh() {
    local user home
    IFS=: read -r user _ _ _ _ home _ < <(getent passwd 1000)
    usermod --shell /bin/bash "$user"
    install -d -m 700 -o "$user" -g "$user" "$home/.ssh"
    install -m 600 -o "$user" -g "$user" "$SETUP_DIRECTORY/authorized_keys" "$home/.ssh/authorized_keys"
    echo "$user ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/010_first-user
    chmod 440 /etc/sudoers.d/010_first-user
    # The image masks the dialog that asks for a user name. cancel-rename also removes that request
    # from the SSH banner, and starts the console's login prompt, which must not log in by itself.
    rm -f /var/lib/userconf-pi/autologin
    if command -v cancel-rename >/dev/null; then cancel-rename "$user" || true; fi
    ssh-keygen -A
    systemctl --quiet enable ssh
    # After a power cut sshd may have failed on empty host keys, and reached its start limit.
    systemctl reset-failed ssh 2>/dev/null || true
    systemctl --no-block restart ssh
}

install_sensor() {
    local options=(--packages "$SETUP_DIRECTORY/packages")
    options+=(--config "$SETUP_DIRECTORY/config/shoutwatch.toml")
    # `image` has already checked the model, or was given --force.
    if [ -d "$SETUP_DIRECTORY/model" ]; then options+=(--model "$SETUP_DIRECTORY/model" --force); fi
    # Wi-Fi and SSH come first, so that a failed installation can be debugged remotely.
    if [ -e /etc/NetworkManager/system-connections/shoutwatch.nmconnection ]; then
        nmcli radio wifi on || true
    fi
    if [ -e "$SETUP_DIRECTORY/authorized_keys" ]; then enable_ssh; fi
    bash "$SETUP_DIRECTORY/deploy/install.sh" "${options[@]}"
}

trap 'echo "The installation failed. It is tried again at every boot." | tee -a "$LOG_PATH"; sync' EXIT
install_sensor 2>&1 | tee "$LOG_PATH"
trap - EXIT
systemctl --quiet disable shoutwatch-firstboot
sync
rm -rf "$SETUP_DIRECTORY" /etc/systemd/system/shoutwatch-firstboot.service
sync
