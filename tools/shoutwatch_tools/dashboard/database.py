"""The SQLite database that holds the history."""

import contextlib
import logging
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch_tools.dashboard.migration import MIGRATE_FROM_FORMAT_1
from shoutwatch_tools.dashboard.schema import FORMAT, SCHEMA

log = logging.getLogger(__name__)


@contextlib.contextmanager
def wrap_database_errors(path: Path) -> Iterator[None]:
    """Convert SQLite errors to a ShoutwatchError that names `path` and the remedy."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        is_corrupt = not isinstance(error, sqlite3.OperationalError)
        remedy = "restore it from a backup, or move it away" if is_corrupt else "check its disk"
        raise ShoutwatchError(f"{path}: cannot open the history ({error}); {remedy}") from None


class Database:
    """A thread-safe handle to the database at `path`. `version` increases with each write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = 0
        self.lock = threading.RLock()
        self._local = threading.local()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        with wrap_database_errors(path):
            (format_version,) = self.read("PRAGMA user_version").fetchone()
            check_format(path, format_version, FORMAT)
            if not format_version:
                self._connection.execute("PRAGMA journal_mode = WAL")
                self._run_script(f"BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;")
            elif format_version == 1:
                log.info("converting %s to format %d; a long history takes a minute", path, FORMAT)
                self._run_script(MIGRATE_FROM_FORMAT_1)
                self._run_script("PRAGMA wal_checkpoint(TRUNCATE)")

    def read(self, query: str, *values: object, **named_values: object) -> sqlite3.Cursor:
        """Run `query` with positional `values` or with `named_values`, outside a transaction."""
        return self._connection.execute(query, named_values or values)

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Run the block in one write transaction, which is durable when the block ends."""
        with self.lock:
            with self._connection as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
            self.version += 1

    def get_or_set_setting(self, name: str, value: object, replace: bool = False) -> Any:
        """Return the setting `name`, after storing `value` if it is unset or `replace` is true."""
        with self.open_transaction() as connection:
            verb = "REPLACE" if replace else "INSERT OR IGNORE"
            connection.execute(f"{verb} INTO settings VALUES (?, ?)", (name, value))
        return self.read("SELECT value FROM settings WHERE name = ?", name).fetchone()[0]

    def _run_script(self, script: str) -> None:
        with self._connection as connection:  # rolls back if the script fails
            connection.executescript(script)

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            connection = sqlite3.connect(self.path, isolation_level=None)
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"
                "PRAGMA cache_size = -256"  # KB for each thread; the system caches the file too
            )
            connection.row_factory = sqlite3.Row
            self._local.connection = connection
        return self._local.connection
