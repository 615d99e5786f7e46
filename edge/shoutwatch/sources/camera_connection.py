"""Opens a camera's stream with FFmpeg: its login, its TLS trust, and what it may access."""

import os
import re
import ssl
import warnings
from pathlib import Path

import av
from av.container import InputContainer

from shoutwatch.addresses import CameraAddress, read_password
from shoutwatch.audio.ffmpeg_log import LogEntry
from shoutwatch.config import CameraSettings
from shoutwatch.errors import UsageError
from shoutwatch.sources.stream_decoder import make_probe_options

# FFmpeg's default would delay the first audio by 5 s. FLV reveals its audio track only with that
# track's first packet, so the time cannot be much shorter.
PROBE_S = 1.0
EXTENDED_PROBE_S = 10
# No list includes "file", and no format refers to other URLs as a playlist does.
_PROTOCOLS = {"rtsp": "tcp,tls,udp,rtp", "http": "http,https,tcp,tls", "rtmp": "rtmp,rtmps,tcp,tls"}
_HTTP_FORMATS = "aac,asf,au,flac,flv,live_flv,matroska,mov,mp3,mpegts,ogg,wav"
# The sizes of FFmpeg's buffers for "user:password" after percent-encoding. It truncates silently.
_MAX_LOGIN_BYTES = {"rtsp": 127, "http": 1023, "rtmp": 99}
_DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


class CameraConnector:
    """Raises UsageError if `settings` cannot work. `timeouts_s` is (to open, to read a packet)."""

    def __init__(
        self, address: CameraAddress, settings: CameraSettings, timeouts_s: tuple[float, float]
    ) -> None:
        self.protocol = address.scheme.removesuffix("s")
        self.uses_udp = False
        self._allows_udp = address.scheme == "rtsp"  # UDP would bypass the encryption of rtsps
        self._timeouts_s = timeouts_s
        login = _format_login(address, settings, _MAX_LOGIN_BYTES[self.protocol])
        self._url = address.origin.replace("://", f"://{login}") + address.path
        self._options = make_probe_options(PROBE_S)
        self._options |= _make_tls_options(settings)
        self._options["protocol_whitelist"] = _PROTOCOLS[self.protocol]
        if self.protocol == "rtsp":
            # Some cameras send nothing, or close the session, unless video is requested too.
            self._options["allowed_media_types"] = "audio+video"
            self._options["probesize"] = "32"  # the minimum: RTSP describes its tracks in advance
        else:
            self._options |= {"format_whitelist": _HTTP_FORMATS, "ignore_length": "1"}
            self._options |= {"seekable": "0", "rtmp_live": "live", "rtmp_buffer": "0"}
        # Which options apply depends on the format and on redirects, which are not known yet.
        warnings.filterwarnings("ignore", "The demuxer did not use these options")

    def extend_probing(self) -> None:
        """Search longer for an audio track from now on: a server may send cached video first."""
        self._options |= make_probe_options(EXTENDED_PROBE_S)

    def open_container(self, ffmpeg_errors: list[LogEntry]) -> InputContainer:
        """Connect. `ffmpeg_errors` is the list that captures this thread's FFmpeg log."""
        if self.protocol != "rtsp":
            return av.open(self._url, container_options=self._options, timeout=self._timeouts_s)
        transport = {"rtsp_transport": "udp"} if self.uses_udp else {"rtsp_flags": "prefer_tcp"}
        options = self._options | transport
        try:
            return av.open(
                self._url, "r", "rtsp", container_options=options, timeout=self._timeouts_s
            )
        except av.FFmpegError:
            # FFmpeg itself falls back to UDP only if the camera refuses TCP with status 461.
            is_mismatch = any("Nonmatching transport" in text for _, _, text in ffmpeg_errors)
            self.uses_udp = is_mismatch and self._allows_udp and not self.uses_udp
            if not self.uses_udp:
                raise
        ffmpeg_errors.clear()
        return self.open_container(ffmpeg_errors)


def _format_login(address: CameraAddress, settings: CameraSettings, max_bytes: int) -> str:
    """Return "user:password@" or "". The environment overrides the config, and that the URL."""
    password = os.environ.get("SHOUTWATCH_CAMERA_PASSWORD") or settings.password
    if not password and settings.password_file:
        password = read_password("camera.password_file", settings.password_file)
    password = password or address.password or ""
    username = settings.username or address.username
    if not username:
        if password:
            raise UsageError("the camera has a password but no user name; set camera.username")
        return ""
    login = f"{_escape_login_part(username).replace(':', '%3A')}:{_escape_login_part(password)}"
    if (byte_count := len(os.fsencode(login))) > max_bytes:
        raise UsageError(
            f"the camera's user name and password are too long: they take {byte_count} bytes in "
            f"a URL, and FFmpeg sends only {max_bytes} over {address.scheme}; shorten the password"
        )
    return f"{login}@"


def _escape_login_part(text: str) -> str:
    """Percent-encode only what FFmpeg would misread, because each escape takes three bytes."""
    return re.sub(r"[\0-\x1f/?#%]", lambda match: f"%{ord(match[0]):02X}", text)


def _make_tls_options(settings: CameraSettings) -> dict[str, str]:
    """These apply to every scheme, because an http:// URL may redirect to https://."""
    if not settings.verify:
        return {"tls_verify": "0"}
    if settings.ca_file:
        _validate_ca_file(settings.ca_file)
    # PyAV's GnuTLS looks only in /etc/pki, which Debian lacks, and ignores SSL_CERT_FILE.
    ca_file = settings.ca_file or ssl.get_default_verify_paths().cafile or _DEBIAN_CA_FILE
    return {"tls_verify": "1", "ca_file": str(ca_file)}


def _validate_ca_file(path: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise UsageError(f"camera.ca_file: {path} has no certificate in PEM format") from None
    except OSError as error:
        raise UsageError(f"camera.ca_file: cannot read {path}: {error.strerror}") from None
