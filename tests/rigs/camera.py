"""Cameras on loopback: minimal RTSP and HTTP servers that reproduce faults of real ones."""

import base64
import contextlib
import http.server
import re
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time

import numpy as np
import soxr

from shoutwatch.audio import RATE_HZ, synthesis

PACKET_SAMPLES = 160  # 20 ms at 8 kHz
G711_TRACK = "m=audio 0 RTP/AVP 0"
AAC_TRACK = (
    "m=audio 0 RTP/AVP 97\r\na=rtpmap:97 MPEG4-GENERIC/16000/1\r\n"
    "a=fmtp:97 mode=AAC-hbr;sizelength=13;indexlength=3;indexdeltalength=3;config=1408"
)
VIDEO_TRACK = "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000"
VIDEO_PAYLOAD = b"\x65\x88" + bytes(range(1, 60))  # an H.264 slice that no decoder could use


def encode_mu_law(audio, rate_hz=8000):
    """Return 16 kHz `audio` as G.711 bytes at `rate_hz`."""
    linear = soxr.resample(audio, RATE_HZ, rate_hz) * 32768
    magnitude = np.minimum(np.abs(linear), 32635).astype(int) + 132
    segment = np.log2(magnitude).astype(int) - 7
    code = (linear < 0) << 7 | segment << 4 | magnitude >> (segment + 3) & 15
    return (~code).astype(np.uint8).tobytes()


def create_certificate(directory, subject="IP:127.0.0.1"):
    """Write a self-signed certificate for `subject`. Returns its path and its key's path."""
    certificate_path = directory / "certificate.pem"
    key_path = directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", "/CN=camera", "-addext", f"subjectAltName={subject}"]
    command += ["-keyout", key_path, "-out", certificate_path]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path


class _LoopbackServer(socketserver.ThreadingTCPServer):
    """A context manager. `certificate` is a result of `create_certificate`, and enables TLS."""

    daemon_threads = True

    def __init__(self, scheme, handler_class, credentials, certificate):
        super().__init__(("127.0.0.1", 0), handler_class)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.origin = f"{scheme}{'s' * bool(certificate)}://127.0.0.1:{self.server_address[1]}"
        self.authorization = None
        if credentials:
            self.authorization = "Basic " + base64.b64encode(credentials.encode()).decode()
        self.fault = None
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.fault = "off"
        self.shutdown()
        self.server_close()

    def count_requests(self, text):
        return sum(text in request for request in self.requests)


class RtspCamera(_LoopbackServer):
    """Sends video, and room noise as G.711 that is declared as 8 kHz but has `rate_hz`.

    `quirk` is permanent: "requires video", "closes audio-only sessions", "talk-back track" or
    "mismatched transport". `fault` can change at any time: "off", "no audio track", "video only",
    "losing" (every packet), "paused" (packets are sent later) or "slow" (a quarter of the pace).
    """

    def __init__(self, credentials=None, certificate=None, quirk=None, rate_hz=8000):
        super().__init__("rtsp", _RtspHandler, credentials, certificate)
        self.quirk = quirk
        self.rate_hz = rate_hz
        self.audio_track = G711_TRACK
        self.background = encode_mu_law(synthesis.synthesize_room_noise(4), rate_hz)
        self.sound = b""  # the part of the last `play` that is still to be sent
        self.status_by_method = {}
        self.is_ready = threading.Event()  # DESCRIBE is answered only while this is set
        self.is_ready.set()
        self.jump_s = 0  # added to the timestamps
        self.packet_count = 0  # of audio, whether sent or not

    def play(self, audio):
        """Send 16 kHz `audio` as fast as the client reads it, and then room noise again."""
        self.sound = encode_mu_law(audio, self.rate_hz)

    def build_sdp(self):
        tracks = {"video": VIDEO_TRACK}
        if self.quirk == "talk-back track":
            tracks["talk-back"] = f"{G711_TRACK}\r\na=sendonly"
        if self.fault != "no audio track":
            tracks["audio"] = self.audio_track
        sections = [f"{track}\r\na=control:{name}\r\n" for name, track in tracks.items()]
        return "v=0\r\ns=camera\r\nt=0 0\r\n" + "".join(sections)


class _RtspHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self._senders = {}  # by track name
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as self._udp:
            self._udp.bind(("127.0.0.1", 0))
            while self.server.fault != "off" and (request := self.rfile.readline().decode()):
                self.server.requests.append(request)
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                method, url, _ = request.split()
                status = self._respond(method, url, dict(line.split(": ", 1) for line in lines))
                if method == "PLAY" and status == 200:
                    return self._stream_packets()

    def _respond(self, method, url, headers):
        camera = self.server
        status = camera.status_by_method.get(method, 200)
        fields = {"CSeq": headers["CSeq"], "Session": 1}
        body = ""
        if headers.get("Authorization") != camera.authorization:
            status = 401
            fields["WWW-Authenticate"] = 'Basic realm="camera"'
        elif method == "DESCRIBE" and status == 200:
            camera.is_ready.wait()
            body = camera.build_sdp()
        elif method == "SETUP":
            fields["Transport"] = self._add_sender(url.rpartition("/")[2], headers["Transport"])
        fields["Content-Length"] = len(body)
        header = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"RTSP/1.0 {status} Status\r\n{header}\r\n{body}".encode())
        return status

    def _add_sender(self, track_name, transport):
        """Register how to send the track's packets. Returns the Transport of the response."""
        if match := re.search(r"client_port=(\d+)", transport):
            address = "127.0.0.1", int(match[1])
            self._senders[track_name] = lambda packet: self._udp.sendto(packet, address)
            return f"{transport};server_port={self._udp.getsockname()[1]}"
        prefix = b"$" + bytes([int(re.search(r"interleaved=(\d+)", transport)[1])])
        self._senders[track_name] = lambda packet: self.wfile.write(
            prefix + len(packet).to_bytes(2) + packet
        )
        is_mismatched = self.server.quirk == "mismatched transport"
        return "RTP/AVP;unicast" if is_mismatched else transport

    def _stream_packets(self):
        camera = self.server
        camera.session = self  # an abandoned session must not consume part of a sound
        has_video = "video" in self._senders
        if not has_video and camera.quirk == "closes audio-only sessions":
            return
        unsent_packets = []
        next_send_at = time.monotonic()
        sequence_number = 0
        while camera.fault != "off" and camera.session is self:
            sequence_number += 1
            offset = sequence_number * PACKET_SAMPLES
            if camera.sound and camera.fault in (None, "paused"):
                payload = camera.sound[:PACKET_SAMPLES]
                camera.sound = camera.sound[PACKET_SAMPLES:]
            else:
                payload = camera.background[offset % len(camera.background) :][:PACKET_SAMPLES]
                slowdown = 4 if camera.fault == "slow" else 1
                next_send_at += slowdown * PACKET_SAMPLES / camera.rate_hz
                time.sleep(max(next_send_at - time.monotonic(), 0))
            if camera.fault != "losing" and (has_video or camera.quirk != "requires video"):
                unsent_packets += self._build_packets(sequence_number, offset, payload)
            while unsent_packets and camera.fault != "paused":
                track_name, packet = unsent_packets.pop(0)
                if send_packet := self._senders.get(track_name):
                    send_packet(packet)
            camera.packet_count += 1

    def _build_packets(self, sequence_number, offset, payload):
        """Return (track name, RTP packet) for the audio, and sometimes for a video frame."""
        camera = self.server
        packets = []
        if camera.fault != "video only":
            payload_type = int(camera.audio_track.split()[3])
            timestamp = offset + camera.jump_s * 8000
            header = struct.pack(">BBHII", 0x80, payload_type, sequence_number, timestamp, 1)
            packets.append(("audio", header + payload))
        if sequence_number % 5 == 0:
            timestamp = offset * 90_000 // camera.rate_hz
            header = struct.pack(">BBHII", 0x80, 0x80 | 96, sequence_number // 5, timestamp, 2)
            packets.append(("video", header + VIDEO_PAYLOAD))
        return packets


class HttpCamera(_LoopbackServer):
    """Answers each request with `status`, `headers` and `body`, and then closes the connection."""

    def __init__(self, body=b"", credentials=None, certificate=None):
        super().__init__("http", _HttpHandler, credentials, certificate)
        self.status = 200
        self.headers = {}
        self.body = body


class _HttpHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.requests.append(self.requestline)
        is_authorized = self.headers["Authorization"] == camera.authorization
        with contextlib.suppress(OSError):
            self.send_response_only(camera.status if is_authorized else 401)
            challenge = {"WWW-Authenticate": 'Basic realm="camera"'}
            for name, value in (camera.headers if is_authorized else challenge).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(camera.body if is_authorized else b"")
