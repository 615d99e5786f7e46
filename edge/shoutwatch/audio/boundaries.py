"""Finds where a second recording starts in concatenated files, or in a pipe whose writer restarted.

FFmpeg reads a second header as samples, as damage or as the end, and reports none of these. So
the input is split at each header, and every part is opened on its own.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_SIGNATURE_BYTES = 256  # consecutive searches must overlap by this much
HEADER_BYTES = 2048  # enough to recognise a format


class _Signature(NamedTuple):
    pattern: bytes
    offset: int = 0  # of the pattern in the header
    min_part_bytes: int = 1


_WAV = _Signature(rb"R(?:IFF|F64)....WAVE")
_ID3 = _Signature(rb"ID3[\x02-\x04]\0\0[\0-\x7f]{4}")
# The program association and program map tables of MPEG-TS (ISO 13818-1, 2.4.4). They repeat, so
# only a table whose content has changed starts a new recording.
_TS_TABLE = _Signature(
    rb"\x47(?P<pid>[\x40-\x5f].)(?:[\x10-\x1f]|[\x30-\x3f].\0\xff{0,170})\0(?P<table>[\0\x02])\xb0"
    rb"(?P<size>.)(?=(?P<section>(?P<program>..).\0\0.{8,64}))"
)
_SIGNATURES = (
    _WAV,
    _Signature(rb"FORM....AIF[FC]"),
    _Signature(rb"\.snd\0\0\0[\x18-\x40]"),  # AU
    _Signature(rb"fLaC[\0\x80]\0\0\x22"),
    _Signature(rb"OggS\0\x02\0{8}", min_part_bytes=256),  # occurs once for each track
    _Signature(rb"#!AMR(?:-WB)?\n"),
    _Signature(rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86"),  # Matroska
    _Signature(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),  # WMA
    _Signature(rb"ftyp(?<=\0\0\0.ftyp)", offset=4),  # MP4
    _Signature(rb"FLV\x01.\0\0\0\x09"),
    _Signature(rb"nut/multimedia container"),
    _ID3,
)


class BoundaryFinder:
    """Finds the end of the one recording that starts with `header`.

    It searches for another header of the same format, or with `any_format` of any known format.
    """

    def __init__(self, header: bytes, any_format: bool = False) -> None:
        own_signature = _identify_format(header)
        self.is_wav = own_signature is _WAV
        self.has_header = own_signature is not None
        # MP3 and AAC frames need no header, but the next file may start with a tag.
        self._own_signature = own_signature or (_ID3 if header.startswith(b"\xff") else None)
        self._signatures = [self._own_signature] if self._own_signature else []
        if any_format:
            self._signatures = [*_SIGNATURES, _TS_TABLE]
            if own_signature is _TS_TABLE:
                self._signatures.remove(_ID3)  # it may carry tags as timed metadata
        self._sections: dict[bytes, bytes] = {}

    @property
    def can_find_boundary(self) -> bool:
        """False if the format has no known header, so that searching is pointless."""
        return bool(self._signatures)

    def find_boundary(self, data: bytes, position: int) -> int | None:
        """Return the index in `data` at which the next recording starts, or None.

        `position` is the offset of `data` in this recording, and must not decrease between calls.
        """
        indexes = []
        for signature in self._signatures:
            matches: Iterable[re.Match[bytes]] = re.finditer(signature.pattern, data, re.DOTALL)
            if signature is _TS_TABLE and (signature is self._own_signature or not self.has_header):
                matches = filter(self._has_table_changed, matches)
            # A container's header may embed another format's, as Matroska does for FLAC.
            is_foreign = (
                self.has_header and not self.is_wav and signature is not self._own_signature
            )
            min_position = HEADER_BYTES if is_foreign else signature.min_part_bytes
            for match in matches:
                index = match.start() - signature.offset
                if position + index >= min_position:
                    indexes.append(index)
                    break
        return min(indexes, default=None)

    def _has_table_changed(self, match: re.Match[bytes]) -> bool:
        """Return whether the MPEG-TS table in `match` differs from the first one of its program."""
        key = match["pid"] + match["program"] if match["table"] == b"\x02" else match["pid"]
        section = match["section"][: match["size"][0]]
        known_section = self._sections.setdefault(key, section)
        # A section may be cut off by the end of the data.
        return not (section.startswith(known_section) or known_section.startswith(section))


def _identify_format(header: bytes) -> _Signature | None:
    """Return the signature of the format that `header` starts, or None if it is unknown."""
    for signature in _SIGNATURES:
        if re.compile(signature.pattern, re.DOTALL).match(header, signature.offset):
            return signature
    # A transport stream may start anywhere, so look for the sync bytes of its 188-byte packets.
    if re.search(_TS_TABLE.pattern + rb"|(?:\x47.{187}){5}", header, re.DOTALL):
        return _TS_TABLE
    return None
