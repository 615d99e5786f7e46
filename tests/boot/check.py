"""Follows docs/flashing.md and docs/fleet.md on an emulated board. `make image-test` runs it."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr

from boot.guest import QemuGuest
from rigs.bundles import copy_bundle
from rigs.microphone import mix_with_room_noise
from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.files import read_audio
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.package_data import get_data_directory
from shoutwatch.provisioning.transfer import pack_bundle
from shoutwatch_tools.deployment import packages
from shoutwatch_tools.deployment.credentials import read_passwords
from shoutwatch_tools.deployment.disk import FileEntry, SymlinkEntry, open_image
from shoutwatch_tools.deployment.ssh import REMOTE_COMMAND

CONFIG = """\
[microphone]
device = "hw:Loopback,1"
rate_hz = 48000
[mqtt]
broker = "mqtt://127.0.0.1"
"""
WIFI_NAME = "Café; 1"
WIFI_PASSWORD = r" it's #1\n;= "
BROKER_DEBS = ["mosquitto", "mosquitto-clients", "libmosquitto1", "libcjson1", "libdlt2"]
BOOT_DIRECTORY = "/boot/firmware"
UNIT_DIRECTORY = "/usr/lib/systemd/system"
MIXER_CONTROL = "iface=PCM,name='PCM Rate Shift 100000',subdevice=7"  # of a stream not in use
# Replaces userconfig.service, the first-user dialog of Raspberry Pi OS.
FIRST_USER_DIALOG_UNIT = b"[Service]\nExecStart=touch /dialog-ran\n"


def make_sensor_image(base_path, directory):
    (directory / "sensor.toml").write_text(CONFIG)
    (directory / "fleet.csv").write_text("id,location\nyard,Back yard\nhall,Front hall\n")
    (directory / "wifi.txt").write_text(WIFI_PASSWORD + "\n")
    copy_bundle(directory / "site")
    tools_command = f"{sys.executable} -m shoutwatch_tools"
    for command in (
        "ssh-keygen -q -t ed25519 -N '' -f key",
        f"{tools_command} fleet write fleet.csv --config sensor.toml --out fleet",
        f"{tools_command} image --base '{base_path}' --config sensor.toml --out sensor.img"
        " --model site --force"
        f" --wifi '{WIFI_NAME}' --wifi-country DE --wifi-password-file wifi.txt --ssh-key key.pub"
        " --ntp 127.0.0.1 --i2s --cache ../packages",
    ):
        subprocess.run(command, shell=True, cwd=directory, check=True)
    disk = open_image(directory / "sensor.img")
    disk.write_boot(
        "shoutwatch.toml", (directory / "fleet/sensors/yard/shoutwatch.toml").read_bytes()
    )
    disk.write(
        {
            f"{UNIT_DIRECTORY}/userconfig.service": FileEntry(FIRST_USER_DIALOG_UNIT),
            f"{UNIT_DIRECTORY}/multi-user.target.wants/userconfig.service": SymlinkEntry(
                "../userconfig.service"
            ),
        }
    )
    return disk


def make_fixture_disk(release, shout_path, directory):
    """Build a disk with the broker, sounds and access point, which the image must not contain."""
    fixture_directory = directory / "fixtures"
    deb_directory = directory.parent / f"broker-{release}"
    if not deb_directory.is_dir():
        deb_directory.mkdir()
        extra_debs = ["libwebsockets19t64"] if release == "trixie" else []
        packages.download_debs(release, BROKER_DEBS + extra_debs, deb_directory)
    for deb in deb_directory.iterdir():
        subprocess.run(["dpkg-deb", "--extract", deb, fixture_directory], check=True)
    for source in directory / "fleet/broker", get_data_directory("deploy"):
        shutil.copytree(source, fixture_directory / source.name)
    shutil.copy(directory / "key", fixture_directory)
    (fixture_directory / "packages").mkdir()
    for name, data in packages.collect_packages(release, directory.parent / "packages").items():
        (fixture_directory / "packages" / name).write_bytes(data)
    voice = read_audio(shout_path)
    scene = mix_with_room_noise(np.zeros(RATE_HZ), 0.3 * voice / abs(voice).max())
    soundfile.write(fixture_directory / "shout.wav", soxr.resample(scene, RATE_HZ, 48_000), 48_000)
    (fixture_directory / "paper.tar").write_bytes(pack_bundle(load_bundle("paper")))
    (fixture_directory / "mosquitto.conf").write_text(
        "user root\npassword_file /run/passwd\nacl_file /mnt/broker/shoutwatch.acl\n"
        "listener 1883 127.0.0.1\n"
    )
    (fixture_directory / "access-point.conf").write_text(
        f"network={{\nssid={WIFI_NAME.encode().hex()}\nmode=2\nfrequency=2412\nproto=RSN\n"
        f'key_mgmt=WPA-PSK\npairwise=CCMP\ngroup=CCMP\npsk="{WIFI_PASSWORD}"\n}}\n'
    )
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-d", fixture_directory, f"{fixture_directory}.img", "300M"],
        check=True,
    )
    return directory / "fixtures.img"


def start_broker(guest, passwords):
    """Start Mosquitto, and let the sensor log in only after the subscriber has subscribed."""
    libraries = "/mnt/usr/lib/aarch64-linux-gnu:/mnt/usr/lib"
    start_command = f"systemd-run --quiet --collect -E LD_LIBRARY_PATH={libraries}"
    guest.run("grep -v ^yard: /mnt/broker/shoutwatch.passwd >/run/passwd; : >/run/messages")
    guest.run(f"{start_command} --unit broker /mnt/usr/sbin/mosquitto -c /mnt/mosquitto.conf")
    guest.wait_until("grep ':075B 00000000:0000 0A' /proc/net/tcp")  # listening on port 1883
    guest.run(
        f"{start_command} --unit subscriber -p StandardOutput=append:/run/messages stdbuf -oL"
        f" /mnt/usr/bin/mosquitto_sub -h 127.0.0.1 -u alerts -P {passwords['alerts']}"
        " -t 'shoutwatch/#' -v -d"
    )
    guest.wait_until("grep Subscribed /run/messages")
    guest.run("cat /mnt/broker/shoutwatch.passwd >/run/passwd; systemctl kill -s HUP broker")


def wait_for_message(guest, topic_suffix, substring=""):
    grep_command = f"grep '^shoutwatch/yard/{topic_suffix} .*{substring}' /run/messages"
    guest.wait_until(grep_command)
    return json.loads(guest.run(f"{grep_command} | tail -n 1").split(" ", 1)[1])


def prepare_guest(guest):
    guest.wait_until("systemctl is-active shoutwatch", 600)
    guest.run("mount -o ro /dev/vdb /mnt; modprobe snd-aloop")  # as if plugged in late


def check_install_after_power_loss(guest, passwords):
    guest.start_vm()
    guest.wait_until("ls /opt/shoutwatch/release.*/bin/pip", 600)
    guest.kill_vm()
    guest.start_vm()
    failed_condition = "systemctl is-failed shoutwatch-firstboot"
    guest.wait_until(f"! [ -e /var/lib/shoutwatch-setup ] || {failed_condition}", 1200)
    log = guest.run(f"cat {BOOT_DIRECTORY}/shoutwatch-install.txt")
    assert "the sensor is running" in log, log
    prepare_guest(guest)
    assert guest.run("ls /sys/class/net") == "lo"
    return guest.run("df -h --output=used /; du -sh /opt/shoutwatch; cat /proc/uptime").split()


def check_secret_permissions(guest, passwords):
    assert guest.run("hostname") == "yard"
    modes = guest.run("stat -c '%U %a' /etc/shoutwatch{,/shoutwatch.toml} /var/lib/shoutwatch")
    assert modes.splitlines() == ["shoutwatch 700", "shoutwatch 600", "shoutwatch 700"]
    guest.run(f"! [ -e {BOOT_DIRECTORY}/shoutwatch.toml ] && ! grep -E '^[^:]+:[^!*]' /etc/shadow")
    guest.run("! [ -e /dialog-ran ]")
    return guest.run(f"cat {BOOT_DIRECTORY}/shoutwatch-note.txt")


def check_service_hardening(guest, passwords):
    exposure_summary = guest.run("systemd-analyze security shoutwatch | tail -n 1")
    assert float(exposure_summary.split(": ")[1].split()[0]) <= 2.5
    assert guest.run("systemctl show -P RuntimeWatchdogUSec") == "15s"
    return exposure_summary


def check_network_diagnostics(guest, passwords):
    guest.wait_until(f"grep 'no Wi-Fi, or its driver' {BOOT_DIRECTORY}/shoutwatch-network.txt", 240)
    return guest.run(f"head -n 2 {BOOT_DIRECTORY}/shoutwatch-network.txt")


def check_audio_decoding(guest, passwords):
    return json.loads(guest.run("shoutwatch scan --json /mnt/shout.wav 2>/dev/null | head -n 1"))


def check_model_change_over_ssh(guest, passwords):
    ssh = f"ssh -q -i /mnt/key -o StrictHostKeyChecking=no pi@127.0.0.1 {REMOTE_COMMAND} model"
    assert "running   site@" in guest.run(f"{ssh} show </dev/null")
    assert "running   default@" in guest.run(f"{ssh} back </dev/null")
    assert "running   paper@" in guest.run(f"{ssh} install - </mnt/paper.tar")
    assert '"id": "yard"' in guest.run(f"{ssh.removesuffix('model')} clips list </dev/null")
    report = guest.run("shoutwatch model back")
    assert "running   default@" in report
    return report.split()


def check_shout_alert(guest, passwords):
    start_broker(guest, passwords)
    assert wait_for_message(guest, "health")["location"] == "Back yard"
    guest.run("aplay -q -D plughw:Loopback,0 /mnt/shout.wav")
    return wait_for_message(guest, "alert")


def check_wifi_connection(guest, passwords):
    guest.run("modprobe mac80211_hwsim")
    guest.wait_until("nmcli device set wlan1 managed no")
    note_command = (
        f"systemctl start shoutwatch-connectivity; grep {BOOT_DIRECTORY}/shoutwatch-network.txt -e"
    )
    guest.wait_until(f"{note_command} 'does not find the Wi-Fi'")
    access_point_command = "systemd-run --quiet --collect --unit ap wpa_supplicant -i wlan1 -c"
    guest.run("sed 's/psk=.*/psk=\"another one\"/' /mnt/access-point.conf >/run/other.conf")
    guest.run(f"{access_point_command} /run/other.conf")
    guest.wait_until("journalctl -b -u wpa_supplicant | grep WRONG_KEY", 240)
    guest.run(f"{note_command} 'password seems to be wrong'")
    guest.run(f"systemctl stop ap; {access_point_command} /mnt/access-point.conf")
    guest.wait_until("wpa_cli -i wlan0 status | grep wpa_state=COMPLETED", 240)
    assert guest.run("cat /sys/module/cfg80211/parameters/ieee80211_regdom") == "DE"
    assert "wifi.powersave=2" in guest.run("NetworkManager --print-config")
    return guest.run("wpa_cli -i wlan0 status | grep key_mgmt")


def check_delivery_after_power_loss(guest, passwords):
    first_alert = wait_for_message(guest, "alert")
    guest.run(f"amixer -q -c Loopback cset {MIXER_CONTROL} 99123")
    guest.wait_until("grep 99123 /var/lib/alsa/asound.state && sync", 60)
    guest.run("systemctl stop subscriber broker; aplay -q -D plughw:Loopback,0 /mnt/shout.wav")
    guest.kill_vm()
    guest.disk.write_boot("shoutwatch.toml", b'[mqtt]\nbroker = "mqtt://127.0.0.1\n')
    guest.start_vm()
    prepare_guest(guest)
    start_broker(guest, passwords)
    queued_alert = wait_for_message(guest, "alert")
    assert queued_alert["late"] and queued_alert["id"] != first_alert["id"]
    guest.wait_until(f"amixer -c Loopback cget {MIXER_CONTROL} | grep 99123")
    return queued_alert


def check_invalid_config_ignored(guest, passwords):
    note = guest.run(
        f"cat {BOOT_DIRECTORY}/shoutwatch-note.txt; rm {BOOT_DIRECTORY}/shoutwatch.toml"
    )
    assert "NOT applied" in note and "line 2" in note
    assert guest.run("hostname") == "yard"
    return note


def check_watchdog_restart(guest, passwords):
    guest.run("systemctl kill -s STOP shoutwatch")
    guest.wait_until("journalctl -b -u shoutwatch | grep 'Watchdog timeout'")
    guest.wait_until("systemctl is-active shoutwatch")
    return guest.run("systemctl show -p NRestarts shoutwatch")


def check_camera_service(guest, passwords):
    """No server provides the stream, so the service must run and keep reconnecting."""
    config = "/etc/shoutwatch/cameras/garden.toml"
    guest.run(f"""printf 'id = "garden"\\nsource = "rtsp://127.0.0.1:8554/a"' >{config}""")
    guest.run("systemctl --quiet enable --now shoutwatch@garden")
    guest.wait_until("journalctl -b -u shoutwatch@garden | grep -i refused")
    return guest.run("journalctl -b -o cat -u shoutwatch@garden | tail -n 1")


def check_camera_group_service(guest, passwords):
    """The group leaves a camera to its own unit, and takes it over when that unit stops."""
    config = "/etc/shoutwatch/cameras/gate.toml"
    guest.run(f"""printf 'id = "gate"\\nsource = "rtsp://127.0.0.1:8554/b"' >{config}""")
    guest.run("systemctl --quiet enable --now shoutwatch-cameras")
    show_status = "systemctl show -P StatusText shoutwatch-cameras"
    guest.wait_until(f"{show_status} | grep 'garden is already running.*gate: microphone absent'")
    guest.run("systemctl stop shoutwatch@garden")
    guest.wait_until(f"{show_status} | grep 'garden: microphone absent'")
    guest.run("systemctl stop shoutwatch-cameras; systemctl start shoutwatch{@garden,-cameras}")
    guest.run("sleep 35")  # longer than WatchdogSec
    assert guest.run("systemctl show -P NRestarts shoutwatch-cameras") == "0"
    return guest.run(show_status)


def check_alerts_service(guest, passwords):
    """The unit is installed but disabled, and its environment has Apprise."""
    guest.run("systemctl cat shoutwatch-alerts && ! systemctl is-enabled shoutwatch-alerts")
    return guest.run("/opt/shoutwatch/venv/bin/apprise --version | head -n 1")


def check_camera_only_upgrade(guest, passwords):
    show_camera_pid = "systemctl show -P MainPID shoutwatch@garden"
    old_camera_pid = guest.run(show_camera_pid)
    guest.run("systemctl --quiet disable --now shoutwatch")
    guest.run("/mnt/deploy/install.sh --packages /mnt/packages")
    guest.run("! systemctl is-enabled shoutwatch && ! systemctl is-active shoutwatch")
    assert guest.run(show_camera_pid) not in ("0", old_camera_pid)
    guest.run("systemctl --quiet enable --now shoutwatch")
    return "the camera restarted, and shoutwatch.service stayed disabled"


def check_upgrade_and_uninstall(guest, passwords):
    guest.run("systemctl stop subscriber broker; aplay -q -D plughw:Loopback,0 /mnt/shout.wav")
    guest.run("shoutwatch model install paper && old=$(readlink /opt/shoutwatch/venv)")
    guest.run("/mnt/deploy/install.sh --packages /mnt/packages --cameras && ! [ -e $old ]")
    guest.run("systemctl is-active shoutwatch-cameras && ! systemctl is-active shoutwatch@garden")
    start_broker(guest, passwords)
    assert wait_for_message(guest, "health")["model"].startswith("paper@")
    assert wait_for_message(guest, "alert")["late"]
    guest.run("/mnt/deploy/install.sh --uninstall && ! systemctl is-active shoutwatch")
    guest.run("ls /etc/shoutwatch/shoutwatch.toml /var/lib/shoutwatch/models")
    guest.run("/mnt/deploy/install.sh --uninstall --purge && ! id shoutwatch")
    assert guest.run("find /etc /opt /usr/local -name '*shoutwatch*' -newer /etc/machine-id") == ""
    return "config, outbox and model kept; nothing left after --purge"


CHECKS = (
    check_install_after_power_loss,
    check_secret_permissions,
    check_service_hardening,
    check_audio_decoding,
    check_model_change_over_ssh,
    check_shout_alert,
    check_network_diagnostics,
    check_wifi_connection,
    check_delivery_after_power_loss,
    check_invalid_config_ignored,
    check_watchdog_restart,
    check_camera_service,
    check_camera_group_service,
    check_alerts_service,
    check_camera_only_upgrade,
    check_upgrade_and_uninstall,
)


def create_guest(base_path, shout_path):
    directory = base_path.with_name("run")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return QemuGuest(
        make_sensor_image(base_path, directory),
        make_fixture_disk(base_path.stem, shout_path, directory),
        directory,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "base", type=Path, help="from build_base.sh; its parent is the work directory"
    )
    parser.add_argument("shout", type=Path, help="a recording of a real shout")
    args = parser.parse_args()
    guest = create_guest(args.base.absolute(), args.shout)
    start_time_s = time.monotonic()
    passwords = read_passwords(args.base.with_name("run") / "fleet")
    try:
        for check in CHECKS:
            result = check(guest, passwords)
            print(
                f"{time.monotonic() - start_time_s:5.0f} s  {check.__name__}: {result}", flush=True
            )
    finally:
        guest.kill_vm()


if __name__ == "__main__":
    main()
