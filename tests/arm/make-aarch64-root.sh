#!/bin/bash
# Unpacks Debian Trixie for arm64 with Python and the wheels that `shoutwatch-tools image` stages,
# for qemu-user to run. Usage: make-aarch64-root.sh ROOT_DIRECTORY HOST_PYTHON
set -euo pipefail
root=$1
python=$2
partial_root=$root.part

rm -rf "$partial_root" "$root"
mkdir -p "$(dirname "$root")"
mmdebstrap --quiet --arch=arm64 --variant=extract --include=python3,libstdc++6 \
    trixie "$partial_root"
[ -e "$partial_root/lib" ] || ln -s usr/lib "$partial_root/lib"

mapfile -t pip_arguments < <("$python" -c '
from shoutwatch_tools.deployment import packages
print(*packages.list_pip_target_options("trixie"), *packages.list_requirements(), sep="\n")')
"$python" -m pip install --quiet --disable-pip-version-check --no-compile \
    --target "$partial_root/site-packages" "${pip_arguments[@]}"

"$(dirname "$0")/write-cpuinfo.sh" aarch64 "$partial_root"
mv "$partial_root" "$root"
