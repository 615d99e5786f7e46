#!/bin/sh
# Writes ROOT_DIRECTORY/proc/cpuinfo. The TFLite runtimes select their kernels from that file, and
# crash on the host's. Usage: write-cpuinfo.sh aarch64|armhf ROOT_DIRECTORY
set -eu

if [ "$1" = aarch64 ]; then # a Zero 2 W
    part=0xd03 generation=8
    features='fp asimd evtstrm crc32 cpuid'
else # a Pi 2
    part=0xc07 generation=7
    features='half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva idivt vfpd32 lpae evtstrm'
fi
for core in 0 1 2 3; do
    printf 'processor\t: %s\nFeatures\t: %s\nCPU implementer\t: 0x41\n' "$core" "$features"
    printf 'CPU architecture: %s\nCPU variant\t: 0x0\n' "$generation"
    printf 'CPU part\t: %s\nCPU revision\t: 4\n\n' "$part"
done | install -D -m 644 /dev/stdin "$2/proc/cpuinfo"
