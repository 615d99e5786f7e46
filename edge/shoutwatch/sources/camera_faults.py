"""Translates FFmpeg's errors into a cause, advice, and how soon to reconnect.

FFmpeg's own messages contain the URL and so the password. They are matched, never shown.
"""

import errno
import re
from typing import NamedTuple

import av

from shoutwatch.audio.ffmpeg_log import LogEntry

ADDRESS_ADVICE = "check that the camera is on, and the host, port and path in `source`"
LOGIN_ADVICE = "check the user name, and camera.password or camera.password_file"
AUDIO_ADVICE = "switch on audio in the camera's settings, as AAC, G.711 or Opus"
CODEC_ADVICE = "choose another audio codec in the camera's settings: AAC, G.711 or Opus"
NETWORK_ADVICE = "check the camera and its network"
_CAPACITY_ADVICE = "close other viewers, or connect through a restreamer such as go2rtc"
_CERTIFICATE_ADVICE = (
    "set camera.ca_file to its certificate or its authority's, and use the host name that is in "
    "the certificate; camera.verify = false skips the check"
)


class Backoff(NamedTuple):
    """The delay before reconnecting, which doubles with each consecutive failure."""

    first_s: float
    max_s: float


NO_BACKOFF = Backoff(1.0, 1.0)
REFUSAL_BACKOFF = Backoff(1.0, 8.0)
# Cameras lock an account after a few failed logins in quick succession.
POSSIBLE_LOGIN_BACKOFF = Backoff(2.0, 60.0)
LOGIN_BACKOFF = Backoff(60.0, 60.0)


class CameraFailure(NamedTuple):
    state: str
    cause: str
    advice: str
    backoff: Backoff = NO_BACKOFF


_DENIED = CameraFailure("denied", "it refused the login", LOGIN_ADVICE, LOGIN_BACKOFF)
_NOT_FOUND = CameraFailure(
    "absent",
    "it answered 404, no such stream",
    "check the path in `source`; go2rtc and Frigate also answer 404 when their camera is off or "
    "refuses their password",
    POSSIBLE_LOGIN_BACKOFF,
)
_BUSY_CAUSES = {
    429: "it answered 429, too many requests",
    453: "it answered 453, not enough bandwidth",
    503: "it answered 503, service unavailable",
}
_FAILURE_BY_LOG_PATTERN = {
    r"certificate's owner does not match|[Hh]ostname mismatch": CameraFailure(
        "absent", "its TLS certificate is for another host", _CERTIFICATE_ADVICE, REFUSAL_BACKOFF
    ),
    r"[Cc]ertificate.*(verif|valid)": CameraFailure(
        "absent", "its TLS certificate is not trusted", _CERTIFICATE_ADVICE, REFUSAL_BACKOFF
    ),
    r"Failed to resolve hostname": CameraFailure(
        "absent", "its host name cannot be resolved", ADDRESS_ADVICE
    ),
    r"Nonmatching transport": CameraFailure(
        "unsupported", "it answered with another transport than requested", NETWORK_ADVICE
    ),
    r"Incorrect username|No credentials set|[Aa]uthentication failed": _DENIED,  # RTMP
    r"(Format|Protocol).* not on whitelist": CameraFailure(
        "unsupported",
        "it sent a playlist, or a format or redirect that is not supported",
        "give the URL of the stream itself, or pipe it in through ffmpeg",
        REFUSAL_BACKOFF,
    ),
}
_STATUS_BY_ERROR = {
    av.error.HTTPUnauthorizedError: 401,
    av.error.HTTPForbiddenError: 403,
    av.error.HTTPNotFoundError: 404,
}
_STATUS_PATTERN = r"(?:method \w+ failed:|HTTP error) (\d{3})"
_UNREACHABLE_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT)


def classify_error(
    error: av.FFmpegError | EOFError, log_entries: list[LogEntry], may_hide_login: bool
) -> CameraFailure:
    """Explain `error`, which FFmpeg raised after it logged `log_entries`.

    `may_hide_login` says that a wrong password could appear as a closed connection or an error
    page, as it does over HTTP-FLV and RTMP.
    """
    log_text = "\n".join(message for _, _, message in log_entries)
    for pattern, failure in _FAILURE_BY_LOG_PATTERN.items():
        if re.search(pattern, log_text):
            return failure
    logged_statuses = re.findall(_STATUS_PATTERN, log_text)
    if isinstance(error, av.error.HTTPError | av.error.HTTPClientError) and logged_statuses:
        return _classify_status(int(logged_statuses[-1]))
    for error_class, status in _STATUS_BY_ERROR.items():
        if isinstance(error, error_class):
            return _classify_status(status)
    if isinstance(error, EOFError) or "ends prematurely" in log_text:
        cause = "it closed the connection"
    elif isinstance(error, av.error.InvalidDataError):
        cause = "its answer is not a stream in a known format"
    else:
        cause = str(error.strerror)
    if may_hide_login and getattr(error, "errno", None) not in _UNREACHABLE_ERRNOS:
        advice = f"{ADDRESS_ADVICE}, and the password"
        return CameraFailure("absent", cause, advice, POSSIBLE_LOGIN_BACKOFF)
    return CameraFailure("absent", cause, ADDRESS_ADVICE)


def _classify_status(status: int) -> CameraFailure:
    if status in (401, 403):
        return _DENIED
    if status == 404:
        return _NOT_FOUND
    if status in _BUSY_CAUSES:
        return CameraFailure("busy", _BUSY_CAUSES[status], _CAPACITY_ADVICE, REFUSAL_BACKOFF)
    advice = "check the path in `source`, and the log of the camera or server"
    return CameraFailure("absent", f"it answered {status}", advice, REFUSAL_BACKOFF)
