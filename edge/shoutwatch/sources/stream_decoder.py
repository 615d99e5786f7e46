"""Decodes the audio of a camera or a pipe in a thread of its own. Video is never decoded."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
from av.container import InputContainer

from shoutwatch.audio.decoding import get_frame_format, to_float_samples
from shoutwatch.audio.ffmpeg_log import LogEntry, capture_ffmpeg_errors
from shoutwatch.sources.faults import Overrun
from shoutwatch.sources.pcm import PcmFormat

BLOCK_S = 0.04  # packets do not line up with the model's steps, so this adds to the latency
FIRST_BLOCK_S = 0.12  # all that FFmpeg buffered while probing, or a gap would seem longer
MAX_QUEUED_BLOCKS = 48
MIN_GAP_S = 0.25  # a shorter gap is spliced, so that one lost packet does not end an event
TRACK_CHOICE_S = 0.5  # how long a later track must be the only one with audio
MAX_FAILED_PACKETS = 50  # in a row: 1 s of G.711, or 3 s of 16 kHz AAC


class StreamError(Exception):
    """The stream has no usable audio. The message is safe to show."""


class NoAudioTrackError(StreamError):
    """The stream lists no audio track at all."""


class DecodedChunk(NamedTuple):
    data: bytes  # interleaved frames in `pcm_format`
    pcm_format: PcmFormat  # with the rate that the stream declares
    codec: str
    frame_count: int
    received_at: float  # monotonic seconds


def make_probe_options(probe_s: float) -> dict[str, str]:
    """Return FFmpeg options that limit probing to `probe_s`, and to audio decoders."""
    audio_decoders = []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # only an encoder has this name
            if av.Codec(name, "r").type == "audio":
                audio_decoders.append(name)
    return {
        "analyzeduration": str(round(probe_s * 1e6)),
        "max_probe_packets": "1",
        "codec_whitelist": ",".join(audio_decoders),
    }


class StreamDecoder:
    """Runs `read_input(self)`, which opens containers and passes each to `decode_container`.

    `items` receives audio, an Overrun at each discontinuity, and last the exception that ended
    the stream, which is EOFError for a normal end.
    """

    def __init__(self, read_input: Callable[["StreamDecoder"], None]) -> None:
        self.items: queue.Queue[DecodedChunk | Exception] = queue.Queue(MAX_QUEUED_BLOCKS)
        self.is_active = True
        self.ffmpeg_errors: list[LogEntry] = []  # since the last decoded audio
        self.last_video_at = -math.inf  # monotonic seconds
        self.decoded_s = 0.0
        self.packet_count = 0  # of all tracks
        threading.Thread(target=self._run, args=[read_input], daemon=True).start()

    def decode_container(self, container: InputContainer) -> None:
        """Enqueue the audio of `container` until it ends. Raises StreamError or FFmpegError."""
        frames: list[av.AudioFrame] = []
        block_s = FIRST_BLOCK_S
        codec = ""
        expected_s = None  # the next timestamp, on the sender's clock
        try:
            for codec, frame in self._iter_frames(container):
                jump_s = 0.0
                if frame.time is not None and expected_s is not None:
                    jump_s = frame.time - expected_s
                has_new_format = frames and get_frame_format(frame) != get_frame_format(frames[0])
                if jump_s > MIN_GAP_S or has_new_format:
                    self._flush_frames(frames, codec)
                if jump_s > MIN_GAP_S:
                    self.enqueue(Overrun(jump_s))
                if expected_s is None or abs(jump_s) > MIN_GAP_S:
                    expected_s = frame.time
                if expected_s is not None:
                    expected_s += frame.samples / frame.sample_rate
                frames.append(frame)
                if _sum_duration_s(frames) >= block_s:
                    self._flush_frames(frames, codec)
                    block_s = BLOCK_S
        finally:
            self._flush_frames(frames, codec)

    def enqueue(self, item: DecodedChunk | Exception) -> None:
        """Add `item` to `items`, waiting for space unless `is_active` has been cleared."""
        while self.is_active:
            with contextlib.suppress(queue.Full):
                return self.items.put(item, timeout=0.5)

    def _run(self, read_input: Callable[["StreamDecoder"], None]) -> None:
        try:
            with capture_ffmpeg_errors() as self.ffmpeg_errors:
                read_input(self)
            raise EOFError
        except Exception as error:  # the reader thread classifies it
            self.enqueue(error)

    def _iter_frames(self, container: InputContainer) -> Iterator[tuple[str, av.AudioFrame]]:
        """Yield (codec, frame) from the first track that has audio. A talk-back track has none."""
        decoders = _list_decoders(container)
        buffered_frames: dict[int, list[av.AudioFrame]] = {index: [] for index in decoders}
        video_indexes = {track.index for track in container.streams.video}
        failed_count = 0
        for packet in container.demux():
            if not self.is_active:
                return
            self.packet_count += bool(packet.size)
            index = packet.stream_index
            if index not in decoders:
                if packet.size and index in video_indexes:
                    self.last_video_at = time.monotonic()
                continue
            frames = buffered_frames[index]
            try:
                frames += decoders[index].decode(packet if packet.size else None)
            except av.FFmpegError:  # the next timestamp shows how much was lost
                failed_count += 1
                if failed_count >= MAX_FAILED_PACKETS:
                    codec = decoders[index].name
                    raise StreamError(f"its {codec} audio cannot be decoded") from None
                continue
            if frames and (index == min(decoders) or _sum_duration_s(frames) >= TRACK_CHOICE_S):
                decoders = {index: decoders[index]}
                failed_count = 0
                self.ffmpeg_errors.clear()
                yield from ((decoders[index].name, frame) for frame in frames)
                frames.clear()

    def _flush_frames(self, frames: list[av.AudioFrame], codec: str) -> None:
        if frames:
            pcm_format = PcmFormat(frames[0].sample_rate, frames[0].layout.nb_channels, "FLOAT_LE")
            samples = to_float_samples(frames, pcm_format.channels)
            self.decoded_s += _sum_duration_s(frames)
            frames.clear()
            self.enqueue(
                DecodedChunk(samples.tobytes(), pcm_format, codec, len(samples), time.monotonic())
            )


def _list_decoders(container: InputContainer) -> dict[int, av.AudioCodecContext]:
    """Return the decoder of each decodable audio track, by stream index."""
    tracks = container.streams.audio
    decoders = {}
    for track in tracks:
        if track.codec_context:
            # A worker thread that logged an error could deadlock on the GIL.
            track.codec_context.thread_count = 1
            decoders[track.index] = track.codec_context
    if not tracks:
        raise NoAudioTrackError("it has no audio track")
    if not decoders:
        raise StreamError("its audio codec is not supported")
    return decoders


def _sum_duration_s(frames: list[av.AudioFrame]) -> float:
    return sum(frame.samples / frame.sample_rate for frame in frames)
