"""Recordings as phones, cameras and recorders write them."""

import struct
import subprocess

import av
import numpy as np
import soxr

from shoutwatch.audio import RATE_HZ

VIDEO_FRAME_RATE_HZ = 5
# Arguments of `write_media` for a transport stream that differs from the muxer's default with AAC.
TRANSPORT_STREAM_CHANGES = {
    "audio PID": {"codec": "aac", "mpegts_start_pid": "512"},
    "all PIDs": {"codec": "aac", "mpegts_start_pid": "512", "mpegts_pmt_start_pid": "4352"},
    "codec": {"codec": "mp2"},
}


def write_media(
    path, audio, container, codec, rate_hz, *, video_codec=None, layout="mono", **options
):
    """Encode 16 kHz `audio` to `path`. Other `options` than these three go to the muxer.

    `delay_s` starts the audio after the video, `bit_rate` is the audio encoder's, and `tracks` is
    the number of audio tracks.
    """
    delay_s = options.pop("delay_s", 0)
    bit_rate = options.pop("bit_rate", 0)
    track_count = options.pop("tracks", 1)
    samples = soxr.resample(audio.astype(np.float32), RATE_HZ, rate_hz)
    with path.open("wb") as file, av.open(file, "w", container, options) as output:
        if video_codec:
            video_stream = output.add_stream(video_codec, VIDEO_FRAME_RATE_HZ, width=32, height=32)
        audio_streams = [
            output.add_stream(codec, rate_hz, layout=layout) for _ in range(track_count)
        ]
        for audio_stream in audio_streams if bit_rate else ():
            audio_stream.codec_context.bit_rate = bit_rate
        frame_samples = rate_hz // VIDEO_FRAME_RATE_HZ
        for index, start in enumerate(range(0, len(samples), frame_samples)):
            if video_codec:
                video_frame = av.VideoFrame.from_ndarray(
                    np.full((32, 32, 3), index % 256, np.uint8)
                )
                video_frame.pts = index
                output.mux(video_stream.encode(video_frame))
            for audio_stream in audio_streams:
                frame = av.AudioFrame.from_ndarray(
                    samples[None, start : start + frame_samples], "flt", "mono"
                )
                frame.sample_rate = rate_hz
                frame.pts = start + round(delay_s * rate_hz)
                output.mux(audio_stream.encode(frame))
        for stream in output.streams:
            output.mux(stream.encode())
    return path


def encode_media(directory, *arguments, **options):
    """Return the bytes that `write_media` writes, using a file in `directory`."""
    return write_media(directory / "encoded", *arguments, **options).read_bytes()


def write_amr(path, audio):
    """Encode `audio` with SoX, because PyAV's FFmpeg has no AMR encoder."""
    command = ["sox", "-t", "f32", "-r", str(RATE_HZ), "-c", "1", "-", "-C", "7", "-r", "8000"]
    data = audio.astype("<f4").tobytes()
    subprocess.run([*command, "-t", "amr-nb", path], input=data, check=True)
    return path


def copy_to_container(path, source, container):
    with (
        av.open(source) as input_container,
        path.open("wb") as file,
        av.open(file, "w", container) as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams[0], opaque=True)
        for packet in input_container.demux():
            if packet.size:
                packet.stream = stream
                output_container.mux(packet)
    return path


def write_flac(path, audio, bit_depth):
    """Use the reference encoder, the only one that accepts any `bit_depth`."""
    sample_bytes = -(-bit_depth // 8)
    values = np.rint(audio * 2 ** (bit_depth - 1)).astype("<i4") << (8 * sample_bytes - bit_depth)
    data = values.view("u1").reshape(-1, 4)[:, :sample_bytes].tobytes()
    pcm_guid = bytes.fromhex("0100000000001000800000aa00389b71")
    format_chunk = struct.pack(
        "<HHIIHHHHI",
        0xFFFE,
        1,
        RATE_HZ,
        RATE_HZ * sample_bytes,
        sample_bytes,
        8 * sample_bytes,
        22,
        bit_depth,
        4,
    )
    body = (
        b"WAVEfmt (\0\0\0" + format_chunk + pcm_guid + b"data" + struct.pack("<I", len(data)) + data
    )
    wav = b"RIFF" + struct.pack("<I", len(body)) + body
    subprocess.run(["flac", "--silent", "--force", "-o", path, "-"], input=wav, check=True)
    return path
