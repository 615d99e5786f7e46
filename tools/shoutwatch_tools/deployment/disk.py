"""Reads and writes the two partitions of an SD card image, without root and without mounting."""

import lzma
import os
import shutil
import stat
import struct
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError

_SECTOR_BYTES = 512
_CHUNK_BYTES = 1 << 20
_FAT_TYPES = (0x06, 0x0B, 0x0C, 0x0E)
_LINUX_TYPE = 0x83
_PACKAGES_BY_PROGRAM = {"debugfs": "e2fsprogs", "mcopy": "mtools"}


@dataclass(frozen=True)
class FileEntry:
    data: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class SymlinkEntry:
    target: str


@dataclass(frozen=True)
class DirectoryEntry:
    mode: int


FilesystemEntry = FileEntry | SymlinkEntry | DirectoryEntry


@dataclass(frozen=True)
class PartitionLayout:
    """Byte offsets in the image."""

    boot_offset: int
    root_offset: int
    end_offset: int


def check_programs() -> None:
    """Raise if debugfs or mcopy is not installed."""
    for name in _PACKAGES_BY_PROGRAM:
        _find_program(name)


def _find_program(name: str) -> str:
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    if program_path := shutil.which(name, path=search_path):
        return program_path
    raise ShoutwatchError(
        f"{name} is not installed; install the package {_PACKAGES_BY_PROGRAM[name]}"
    )


def _parse_partition_layout(header: bytes, base: Path) -> PartitionLayout:
    """Parse the master boot record in `header`, the first bytes of the image `base`."""
    if header[510:512] == b"\x55\xaa":
        boot_type, boot_sector, _ = struct.unpack_from("<4xB3xII", header, 446)
        root_type, root_sector, root_sector_count = struct.unpack_from("<4xB3xII", header, 462)
        if boot_type in _FAT_TYPES and root_type == _LINUX_TYPE:
            return PartitionLayout(
                boot_offset=_SECTOR_BYTES * boot_sector,
                root_offset=_SECTOR_BYTES * root_sector,
                end_offset=_SECTOR_BYTES * (root_sector + root_sector_count),
            )
    raise ShoutwatchError(
        f"{base}: not a Raspberry Pi OS image, which has a FAT and then a Linux partition; "
        "give the .img or .img.xz file"
    )


def open_image(path: Path) -> "DiskImage":
    """Open the uncompressed image at `path`."""
    with path.open("rb") as file:
        return DiskImage(path, _parse_partition_layout(file.read(_SECTOR_BYTES), path))


def copy_image(base: Path, output_path: Path) -> "DiskImage":
    """Copy `base`, an .img or .img.xz file, to the new sparse file `output_path`."""
    progress_bar = tqdm(
        desc="copying", total=base.stat().st_size, unit="B", unit_scale=True, disable=None
    )
    with progress_bar, base.open("rb") as base_file, output_path.open("xb") as output_file:
        source = lzma.open(base_file) if base.suffix.lower() == ".xz" else base_file  # noqa: SIM115
        try:
            chunk = source.read(_CHUNK_BYTES)
            layout = _parse_partition_layout(chunk, base)
            zeros = bytes(_CHUNK_BYTES)
            while chunk:
                if chunk == zeros:
                    output_file.seek(len(chunk), os.SEEK_CUR)
                else:
                    output_file.write(chunk)
                progress_bar.update(base_file.tell() - progress_bar.n)
                chunk = source.read(_CHUNK_BYTES)
        except (lzma.LZMAError, EOFError) as error:
            raise ShoutwatchError(f"{base}: damaged ({error}); download it again") from None
        if output_file.truncate() < layout.end_offset:
            raise ShoutwatchError(f"{base}: ends before its last partition does; download it again")
    return DiskImage(output_path, layout)


@dataclass(frozen=True)
class DiskImage:
    """An image file with a FAT boot partition and an ext4 root partition."""

    path: Path
    layout: PartitionLayout

    def read_boot(self, name: str) -> bytes:
        """Read the file `name` from the boot partition."""
        return self._run_mcopy(f"::{name}", "-")

    def write_boot(self, name: str, data: bytes) -> None:
        """Create or replace the file `name` on the boot partition."""
        self._run_mcopy("-o", "-", f"::{name}", data=data)

    def has_path(self, path: str) -> bool:
        """Return whether `path` exists on the root partition."""
        return b"Inode:" in self._run_debugfs([f"stat {_escape_argument(path)}"])[0]

    def read(self, path: str) -> bytes:
        """Read `path` from the root partition. A missing file gives empty bytes."""
        return self._run_debugfs([], "-R", f"cat {_escape_argument(path)}")[0]

    def write(self, entries: Mapping[str, FilesystemEntry]) -> None:
        """Create or replace `entries` on the root partition, owned by root, with their parents."""
        parents = {
            str(ancestor) for path in entries for ancestor in PurePosixPath(path).parents[:-1]
        }
        new_parents = {path: DirectoryEntry(0o755) for path in parents if not self.has_path(path)}
        all_entries = {**new_parents, **entries}
        with TemporaryDirectory(dir=self.path.parent) as temporary_directory:
            commands = []
            for index, (path, entry) in enumerate(sorted(all_entries.items())):
                if not isinstance(entry, DirectoryEntry) and self.has_path(path):
                    commands.append(f"rm {_escape_argument(path)}")
                commands += self._build_create_commands(
                    PurePosixPath(path), entry, Path(temporary_directory, str(index))
                )
            errors = self._run_debugfs(commands, "-w")[1]
        if errors:  # debugfs exits with 0 even after an error
            raise ShoutwatchError(f"cannot write to the image's root partition: {errors[0]}")

    def _build_create_commands(
        self, path: PurePosixPath, entry: FilesystemEntry, temporary_path: Path
    ) -> list[str]:
        name = _escape_argument(path.name)
        cd_command = f"cd {_escape_argument(str(path.parent))}"
        if isinstance(entry, SymlinkEntry):
            return [cd_command, f"symlink {name} {_escape_argument(entry.target)}"]
        if isinstance(entry, DirectoryEntry):
            create_command = f"mkdir {name}"
            mode = stat.S_IFDIR | entry.mode
        else:
            temporary_path.write_bytes(entry.data)
            create_command = f"write {temporary_path.parent.name}/{temporary_path.name} {name}"
            mode = stat.S_IFREG | entry.mode
        return [
            cd_command,
            create_command,
            f"set_inode_field {_escape_argument(str(path))} mode 0{mode:o}",
        ]

    def _run_debugfs(self, commands: list[str], *options: str) -> tuple[bytes, list[str]]:
        script = ["-f", "-"] if commands else []
        root_device = f"{self.path.name}?offset={self.layout.root_offset}"
        result = self._run(
            "debugfs", *options, *script, root_device, data="\n".join(commands).encode()
        )
        errors = result.stderr.decode(errors="replace").splitlines()[1:]  # the first is its version
        if any("Filesystem not open" in line for line in errors):
            raise ShoutwatchError(f"cannot open the image's root partition: {errors[0]}")
        return result.stdout, errors

    def _run_mcopy(self, *arguments: str, data: bytes = b"") -> bytes:
        boot_device = f"{self.path.name}@@{self.layout.boot_offset}"
        result = self._run("mcopy", "-i", boot_device, *arguments, data=data)
        if result.returncode:
            cause = result.stderr.decode(errors="replace").strip()
            raise ShoutwatchError(f"the image's boot partition: {cause}")
        return result.stdout

    def _run(
        self, program: str, *arguments: str, data: bytes
    ) -> subprocess.CompletedProcess[bytes]:
        # Both programs parse "?" and "@@" in a path, so they run in the image's directory.
        return subprocess.run(
            [_find_program(program), *arguments],
            input=data,
            capture_output=True,
            cwd=self.path.parent,
            env=os.environ | {"LC_ALL": "C", "MTOOLS_SKIP_CHECK": "1", "DEBUGFS_PAGER": "__none__"},
        )


def _escape_argument(text: str) -> str:
    if not text.isprintable():
        raise ShoutwatchError(f"{text!r}: cannot put a file of this name in the image; rename it")
    return '"' + text.replace('"', '""') + '"'
