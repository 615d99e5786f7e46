#!/bin/bash
# Builds a stand-in for Raspberry Pi OS Lite from Debian arm64: build_base.sh SUITE OUTPUT_DIRECTORY
# It has pi-gen's partitions, locked user and first-boot state, and a subset of its packages.
# Needs root, mmdebstrap, and qemu-user-static registered with binfmt_misc.
set -euo pipefail
suite=$1
out=$2
mkdir -p "$out"
work=$(mktemp -d "$out/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root

# From pi-gen's stages 0 to 2 and Debian's base system. raspi-config brings in alsa-utils, and
# build-essential gcc. There are no Python or ALSA headers, no pip and no broker.
packages=systemd-sysv,systemd-timesyncd,udev,dbus,kmod,initramfs-tools,linux-image-arm64,netbase
packages+=,e2fsprogs,dosfstools,ssh,sudo,gcc,libc6-dev,python3-venv,alsa-utils
packages+=,network-manager,wpasupplicant
if [ "$suite" != bookworm ]; then packages+=,cloud-init; fi

# Leaving out the drivers of real hardware saves minutes of emulated depmod.
cat >"$work/dpkg.cfg" <<'END'
path-exclude=/usr/share/doc/*
path-exclude=/usr/share/man/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/lib/linux-image-*
path-exclude=*/modules/*/kernel/drivers/*.ko*
path-exclude=*/modules/*/kernel/sound/*/*/*.ko*
path-include=*/modules/*/kernel/*virtio*.ko*
path-include=*/modules/*/kernel/*hwsim*.ko*
END
mkdir -p "$root/etc/initramfs-tools/conf.d"
printf 'MODULES=list\nCOMPRESS=gzip\nCOMPRESSLEVEL=1\n' >"$root/etc/initramfs-tools/conf.d/qemu"
printf '%s\n' virtio_pci virtio_blk virtio_console ext4 crc32c >"$root/etc/initramfs-tools/modules"
mmdebstrap --arch=arm64 --variant=apt --skip=check/empty --dpkgopt="$work/dpkg.cfg" \
    --include="$packages" "$suite" "$root" http://deb.debian.org/debian

chroot "$root" useradd --create-home --shell /usr/sbin/nologin --groups sudo,audio,adm pi
systemctl --root="$root" disable ssh
rm -f "$root"/etc/ssh/ssh_host_* "$root/var/lib/dbus/machine-id"
echo uninitialized >"$root/etc/machine-id"
echo raspberrypi >"$root/etc/hostname"
printf '127.0.0.1\tlocalhost\n127.0.1.1\traspberrypi\n' >"$root/etc/hosts"
printf '[main]\nWirelessEnabled=false\n' >"$root/var/lib/NetworkManager/NetworkManager.state"
: >"$root/etc/resolv.conf"
mkdir -p "$root/boot/firmware" "$work/boot"
cat >"$root/etc/fstab" <<'END'
PARTUUID=5347a7c4-01 /boot/firmware vfat defaults 0 2
PARTUUID=5347a7c4-02 / ext4 defaults,noatime 0 1
END
cp "$root"/boot/vmlinuz-* "$work/boot/kernel8.img"
cp "$root"/boot/initrd.img-* "$work/boot/initramfs8"
printf 'auto_initramfs=1\narm_64bit=1\n[cm4]\notg_mode=1\n[all]\n' >"$work/boot/config.txt"
echo 'console=tty1 root=PARTUUID=5347a7c4-02 rootfstype=ext4 fsck.repair=yes rootwait' \
    >"$work/boot/cmdline.txt"
if [ "$suite" != bookworm ]; then
    printf 'dsmode: local\ninstance_id: rpios-image\n' >"$work/boot/meta-data"
    echo '#cloud-config' >"$work/boot/user-data"
    : >"$work/boot/network-config"
    cat >"$root/etc/cloud/cloud.cfg.d/99_raspberry-pi.cfg" <<'END'
datasource_list: [NoCloud, None]
datasource: {NoCloud: {seedfrom: "file:///boot/firmware/"}}
system_info: {default_user: {name: pi, lock_passwd: true}}
END
fi

# A Pi grows its root partition to fill the card; this one is created at its full size.
image=$work/base.img
truncate -s 2568M "$image"
printf 'label-id: 0x5347a7c4\n8MiB,512MiB,c\n520MiB,,83\n' | sfdisk --quiet "$image"
mkfs.vfat -n bootfs -F 32 -s 1 --offset 16384 "$image" 524288 >/dev/null
mcopy -i "$image@@8M" "$work"/boot/* ::
mke2fs -q -t ext4 -L rootfs -O ^huge_file,^64bit -E offset=$((520 << 20)) -d "$root" "$image" 2048M
mv "$image" "$out/$suite.img"
