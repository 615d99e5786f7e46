"""Provisioning actions that install.sh and the sensor's support units run as root."""

import argparse
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.config import SYSTEM_CONFIG, load_config
from shoutwatch.errors import ShoutwatchError
from shoutwatch.provisioning.connectivity import write_connectivity_report
from shoutwatch.provisioning.portable import to_hostname, update_hosts_text
from shoutwatch.provisioning.reconfigure import (
    apply_config,
    check_referenced_files,
    import_boot_config,
    load_active_settings,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_action = parser.add_mutually_exclusive_group(required=True).add_argument
    add_action("--file", type=Path, help="validate and install this config")
    add_action("--check", type=Path, help="only validate this config")
    add_action("--boot", type=Path, help="install the config in this directory, and erase it")
    add_action("--connectivity", type=Path, help="report a network fault in this directory")
    args = parser.parse_args(argv)
    if args.connectivity:
        write_connectivity_report(args.connectivity, SYSTEM_CONFIG)
        return 0
    try:
        if args.file:
            apply_config(args.file, SYSTEM_CONFIG.parent)
        elif args.check:
            check_referenced_files(load_config(args.check))
        else:
            _configure_from_boot(args.boot)
    except (ShoutwatchError, OSError) as error:
        print(f"the config was not accepted: {error}", file=sys.stderr)
        return 1
    return 0


def _configure_from_boot(boot_directory: Path) -> None:
    """Import the config, and derive the host name from its id unless the user chose one.

    Cards that are written from one image need distinct host names.
    """
    old_settings = load_active_settings(SYSTEM_CONFIG.parent)
    default_hostnames = ("raspberrypi", old_settings and to_hostname(old_settings.id))
    new_config = import_boot_config(boot_directory, SYSTEM_CONFIG.parent)
    if new_config and new_config.explicit_id and socket.gethostname() in default_hostnames:
        _set_hostname(to_hostname(new_config.explicit_id))


def _set_hostname(hostname: str) -> None:
    hosts_path = Path("/etc/hosts")
    hosts_text = update_hosts_text(hosts_path.read_text(), hostname)
    write_file_atomically(hosts_path, hosts_text.encode(), 0o644)
    write_file_atomically(Path("/etc/hostname"), f"{hostname}\n".encode(), 0o644)
    socket.sethostname(hostname)
    subprocess.run(["systemctl", "--no-block", "try-restart", "avahi-daemon"], capture_output=True)


if __name__ == "__main__":
    sys.exit(main())
