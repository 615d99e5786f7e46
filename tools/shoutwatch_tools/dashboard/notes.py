"""Notes on episodes. Concurrent edits are merged, so that no user's text is lost."""

from dataclasses import dataclass

from shoutwatch.errors import UsageError
from shoutwatch.validators import CONTROL_CODES
from shoutwatch_tools.dashboard.database import Database

MAX_NOTE_LENGTH = 1_000  # characters
_SEPARATOR = " | "


@dataclass(frozen=True)
class SavedNote:
    note: str
    is_merged: bool  # whether it includes text that another user saved in the meantime


def save_note(
    database: Database, episode_key: int, note: str, previous_note: str
) -> SavedNote | None:
    """Replace `previous_note`, the text that the user edited, with `note`.

    If the stored note has changed since, `note` is appended to it. Return None if there is no
    such episode. Raise UsageError if the result is longer than MAX_NOTE_LENGTH.
    """
    note = _normalize_note(note)
    with database.open_transaction() as connection:
        query = "SELECT note FROM episodes WHERE key = ?"
        if not (row := connection.execute(query, (episode_key,)).fetchone()):
            return None
        stored_note = row["note"]
        is_merged = _normalize_note(stored_note) not in ("", note, _normalize_note(previous_note))
        if is_merged:
            is_included = not note or stored_note.endswith(_SEPARATOR + note)  # as after a retry
            note = stored_note if is_included else stored_note + _SEPARATOR + note
        if len(note) > MAX_NOTE_LENGTH:
            cause = f" Someone else has saved: “{stored_note}”" if is_merged else ""
            raise UsageError(
                f"A note has at most {MAX_NOTE_LENGTH} characters, not {len(note)}.{cause}"
            )
        connection.execute("UPDATE episodes SET note = ? WHERE key = ?", (note, episode_key))
    return SavedNote(note, is_merged)


def _normalize_note(note: str) -> str:
    return CONTROL_CODES.sub("\ufffd", " ".join(note.split()))
