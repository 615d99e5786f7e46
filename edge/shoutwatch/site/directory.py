"""The directory of a site model: one private file for each episode, so that damage stays local."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError
from shoutwatch.site.episodes import StoredEpisode, get_episode_key, read_episode

log = logging.getLogger(__name__)

_FILENAME_PATTERN = re.compile(r"([0-9a-f]{16})\.episode")


class EpisodeDirectory:
    """The episodes in the directory `path`, cached in memory. Other files there are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.episodes: dict[str, StoredEpisode] = {}  # by key
        self.damaged_keys: set[str] = set()
        self.newer_keys: set[str] = set()  # of files in a later release's format
        self.is_readable = True
        self._inodes: dict[str, int] = {}  # by key, of each file when it was last read or written
        self.synchronize()

    def synchronize(self) -> None:
        """Take over what another process has added, replaced or deleted."""
        try:
            inodes = self._list_inodes()
        except OSError as error:
            if self.is_readable:
                log.warning("cannot list the site model in %s: %s", self.path, error.strerror)
            self.is_readable = False
            return
        self.is_readable = True
        for key in {key for key, _ in inodes.items() ^ self._inodes.items()}:
            self._discard(key)
            if key in inodes:
                self._load(key)
        self._inodes = inodes

    def save(self, stored: StoredEpisode) -> None:
        """Write `stored` atomically, and then cache it. Raise OSError if the write fails."""
        key = get_episode_key(stored.episode)
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        write_file_atomically(self.get_path(key), stored.serialize())
        self._discard(key)
        self._inodes[key] = self.get_path(key).stat().st_ino
        self.episodes[key] = stored

    def delete(self, key: str) -> None:
        """Delete the file of `key`. Raise OSError if that fails."""
        self.get_path(key).unlink(missing_ok=True)
        self._discard(key)

    def get_path(self, key: str) -> Path:
        return self.path / f"{key}.episode"

    def _list_inodes(self) -> dict[str, int]:
        """A file is only ever replaced by a rename, so its inode shows whether it has changed."""
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            matches = ((_FILENAME_PATTERN.fullmatch(entry.name), entry) for entry in entries)
            return {match[1]: entry.inode() for match, entry in matches if match}
        return {}

    def _load(self, key: str) -> None:
        """Read the file of `key` into the cache, or record it as damaged or of a newer format."""
        try:
            self.episodes[key] = read_episode(self.get_path(key))
        except ShoutwatchError as error:
            log.warning("%s", error)
            self.newer_keys.add(key)
        except (OSError, ValueError) as error:
            log.warning("%s is damaged and is ignored: %s", self.get_path(key), error)
            self.damaged_keys.add(key)

    def _discard(self, key: str) -> None:
        """Remove `key` from the cache, and leave its file."""
        self.episodes.pop(key, None)
        self._inodes.pop(key, None)
        self.damaged_keys.discard(key)
        self.newer_keys.discard(key)
