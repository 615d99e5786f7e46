"""Builds a small image with Raspberry Pi OS's partitions, and unpacks one with standard tools."""

import os
import subprocess

ENV = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
CMDLINE = "console=serial0,115200 console=tty1 root=PARTUUID=1-02 rootfstype=ext4 rootwait resize"
BOOT_OFFSET_MB = 1
ROOT_OFFSET_MB = 5


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, env=ENV, **options).stdout


def make_base_image(directory, release="trixie", multiarch_triplet="aarch64-linux-gnu", size_mb=16):
    root = directory / f"{release}-root"
    image = directory / f"{release}.img"
    for path, text in {
        "usr/lib/os-release": f"ID=debian\nVERSION_CODENAME={release}\n",
        f"usr/lib/{multiarch_triplet}/libc.so.6": "",
        "etc/hostname": "raspberrypi\n",
        "etc/hosts": "127.0.0.1\tlocalhost\n\n127.0.1.1\t\traspberrypi\n",
        "var/lib/NetworkManager/NetworkManager.state": "[main]\nWirelessEnabled=false\n",
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    with image.open("wb") as file:
        file.truncate((ROOT_OFFSET_MB + size_mb) << 20)
    run_command(
        "sfdisk", image, input=f"{BOOT_OFFSET_MB}MiB,4MiB,c\n{ROOT_OFFSET_MB}MiB,,83\n".encode()
    )
    run_command("mkfs.vfat", "--offset", str(BOOT_OFFSET_MB << 11), image, "4096")
    for name, text in {"cmdline.txt": CMDLINE + "\n", "config.txt": "[pi5]\narm_boost=1"}.items():
        run_command(
            "mcopy", "-i", f"{image}@@{BOOT_OFFSET_MB}M", "-", f"::{name}", input=text.encode()
        )
    run_command(
        "mke2fs",
        "-t",
        "ext4",
        "-E",
        f"offset={ROOT_OFFSET_MB << 20}",
        "-d",
        root,
        image,
        f"{size_mb}M",
    )
    return image


def unpack_image(image, directory):
    """Check the root file system, and return the two partitions as directories (boot, root)."""
    boot = directory / "boot"
    root = directory / "root"
    partition = f"{image}?offset={ROOT_OFFSET_MB << 20}"
    for path in boot, root:
        path.mkdir(parents=True)
    run_command("e2fsck", "-f", "-n", partition)
    run_command("debugfs", "-R", f"rdump / {root}", partition)
    run_command("mcopy", "-s", "-i", f"{image}@@{BOOT_OFFSET_MB}M", "::*", boot)
    return boot, root
