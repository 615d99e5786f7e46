"""An SD card image running in qemu with no network, and a root shell in it."""

import re
import socket
import subprocess
import time

from rigs.waiting import wait_until


class QemuGuest:
    """Boots `disk`, with the read-only `fixture_disk`. The console log goes to `directory`."""

    def __init__(self, disk, fixture_disk, directory):
        self.disk = disk
        self._fixture_disk = fixture_disk
        self._directory = directory
        self._qemu = self._shell = None

    def start_vm(self):
        """Boot with the kernel and options from the boot partition, as a Pi's firmware does."""
        for name in "kernel8.img", "initramfs8":
            (self._directory / name).write_bytes(self.disk.read_boot(name))
        options = self.disk.read_boot("cmdline.txt").decode().strip()
        # With -icount the guest's clock counts instructions, so a busy host drops no audio.
        command = f"""qemu-system-aarch64 -M virt -cpu cortex-a53 -m 512 -icount shift=0 -nic none
            -display none -monitor none -kernel kernel8.img -initrd initramfs8
            -drive file={self.disk.path.name},format=raw,if=virtio
            -drive file={self._fixture_disk.name},format=raw,if=virtio,readonly=on
            -device virtio-rng-pci
            -chardev file,id=log,path=console.log,append=on -serial chardev:log
            -chardev socket,id=shell,path=shell,server=on,wait=off
            -device virtio-serial-pci -device virtconsole,chardev=shell -append""".split()
        (self._directory / "shell").unlink(missing_ok=True)
        options += (
            " console=ttyAMA0 systemd.debug_shell=hvc0 systemd.mask=serial-getty@hvc0.service"
        )
        self._qemu = subprocess.Popen([*command, options], cwd=self._directory)
        wait_until((self._directory / "shell").exists, "qemu")
        self._connect_shell()
        self._read_until(r"# $")
        self.run("stty -echo -onlcr; bind 'set enable-bracketed-paste off'; PS1= PS2=")
        self.run("export SYSTEMD_PAGER=cat SYSTEMD_COLORS=0 TERM=dumb PAGER=cat")

    def _connect_shell(self):
        self._shell = socket.socket(socket.AF_UNIX)
        self._shell.connect(str(self._directory / "shell"))

    def kill_vm(self):
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
            self._shell.close()

    def run(self, command):
        """Run one line of shell, assert that it succeeds, and return its output."""
        self._shell.sendall(f"{command}; echo @@$?@@\n".encode())
        match = self._read_until(r"(?s)(.*)@@(\d+)@@")
        assert match[2] == "0", f"{command} gave status {match[2]}:\n{match[1]}"
        return match[1].strip()

    def wait_until(self, condition, timeout_s=120):
        """Wait until the shell command `condition` succeeds. `timeout_s` is in guest time."""
        loop = f"until {{ {condition}; }} >/dev/null 2>&1; do ((SECONDS < end)) || exit; sleep 2"
        self.run(f"( end=$((SECONDS + {timeout_s})); {loop}; done )")

    def _read_until(self, pattern, timeout_s=3600):
        deadline = time.monotonic() + timeout_s
        data = b""
        while not (match := re.search(pattern, data.decode(errors="replace"))):
            self._shell.settimeout(max(1, deadline - time.monotonic()))
            chunk = self._shell.recv(65536)
            assert chunk, f"qemu stopped; see {self._directory}/console.log"
            data += chunk
        return match
