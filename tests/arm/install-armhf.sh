#!/bin/bash
# Runs deploy/install.sh in a minimal 32-bit Debian Bookworm under emulation, and keeps the result
# as the armhf root of check.py. Needs root, and qemu-user-static registered with binfmt_misc.
# Usage: install-armhf.sh ROOT_DIRECTORY
set -euo pipefail
root=$1
partial_root=$root.part
script_directory=$(dirname "$(readlink -f "$0")")

rm -rf --one-file-system "$partial_root" "$root"
mkdir -p "$(dirname "$root")"
# The installer must fetch everything else itself.
mmdebstrap --quiet --arch=armhf --variant=apt --include=python3,systemd \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    bookworm "$partial_root" http://deb.debian.org/debian
"$script_directory/write-cpuinfo.sh" armhf "$partial_root"

mkdir "$partial_root/checkout"
tar -C "$script_directory/../.." -c --exclude=__pycache__ \
    pyproject.toml README.md deploy edge tools models | tar -C "$partial_root/checkout" -x
# pip trusts the same certificate authorities as this machine.
cp /etc/ssl/certs/ca-certificates.crt "$partial_root/host-ca.crt"
chroot "$partial_root" env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin DEBIAN_FRONTEND=noninteractive \
    QEMU_CPU=cortex-a7 PIP_CERT=/host-ca.crt /checkout/deploy/install.sh
systemctl --root="$partial_root" is-enabled shoutwatch.service

release=$(readlink "$partial_root/opt/shoutwatch/venv")
ln -s ".$release/lib/python3.11/site-packages" "$partial_root/site-packages"
mv "$partial_root" "$root"
