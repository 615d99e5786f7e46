"""Server-side login sessions, and the rate limit on wrong passwords."""

import contextlib
import hashlib
import secrets
import sqlite3
import threading
from collections import deque
from collections.abc import Hashable, Mapping

from shoutwatch_tools.dashboard.database import Database
from shoutwatch_tools.dashboard.periods import DAY_S

LOGIN_LIFETIME_DAYS = 30  # since the last request


class LoginStore:
    """The valid login tokens. A `password` that differs from the last one revokes them all.

    Creating and refreshing a login work on a full disk too, so that users can see that fault.
    """

    def __init__(self, database: Database, password: str | None, secret: str) -> None:
        self._database = database
        password_hash = password and (
            hashlib.scrypt(password.encode(), salt=secret.encode(), n=2**12, r=8, p=4).hex()
        )
        if database.get_or_set_setting("password_hash", password_hash) != password_hash:
            with database.open_transaction() as connection:
                connection.execute("DELETE FROM logins")
            database.get_or_set_setting("password_hash", password_hash, replace=True)
        self._last_used_s: dict[str, float] = dict(database.read("SELECT * FROM logins").fetchall())

    def create_token(self, now_s: float) -> str:
        token = secrets.token_urlsafe(32)
        self._record_use(_hash_token(token), now_s)
        return token

    def validate_token(self, token: str, now_s: float) -> bool:
        """Return whether `token` is valid at `now_s`, and extend its lifetime once a day."""
        token_hash = _hash_token(token)
        idle_s = now_s - self._last_used_s.get(token_hash, -float("inf"))
        if idle_s > LOGIN_LIFETIME_DAYS * DAY_S:
            return False
        if idle_s > DAY_S:
            self._record_use(token_hash, now_s)
        return True

    def revoke_token(self, token: str) -> None:
        self._last_used_s.pop(_hash_token(token), None)
        with self._database.open_transaction() as connection:
            connection.execute("DELETE FROM logins WHERE token_hash = ?", (_hash_token(token),))

    def _record_use(self, token_hash: str, now_s: float) -> None:
        self._last_used_s[token_hash] = now_s
        with contextlib.suppress(sqlite3.Error), self._database.open_transaction() as connection:
            connection.execute("REPLACE INTO logins VALUES (?, ?)", (token_hash, now_s))
            connection.execute(
                "DELETE FROM logins WHERE last_used_s < ?", (now_s - LOGIN_LIFETIME_DAYS * DAY_S,)
            )


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class FailureLimiter:
    """Counts the failed attempts of the last minute under caller-defined keys."""

    def __init__(self) -> None:
        self._failures: deque[tuple[float, frozenset[Hashable]]] = deque(maxlen=10_000)
        self._lock = threading.Lock()

    def allow_attempt(self, limits: Mapping[Hashable, int], is_failure: bool, now_s: float) -> bool:
        """Return False if any key in `limits` has reached its limit, or else count a failure."""
        with self._lock:
            while self._failures and self._failures[0][0] < now_s - 60:
                self._failures.popleft()
            for key, limit in limits.items():
                if sum(key in keys for _, keys in self._failures) >= limit:
                    return False
            if is_failure:
                self._failures.append((now_s, frozenset(limits)))
        return True
