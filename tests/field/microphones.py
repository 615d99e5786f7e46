"""The microphones benchmark: does weighing loudness ever hide what the sound alone would find?

One scene of speech, household sounds, shouts and screams passes through each signal chain, and is
scanned with and without `--no-loudness`. docs/benchmarks.md has the method.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from home import SELF_NOISE_SPL, ClipSampler, apply_automatic_gain, scale_to_spl
from residents import count_alerted_spans, scan_alert_times
from scipy.signal import oaconvolve, resample_poly

from field import RATE_HZ, TARGET_LABELS, compute_frame_power, read_audio

TARGET_COUNT = 60
TARGET_SPL = {"shout": 80, "scream": 88}
BACKGROUND_SPL = 33
FRAME_SAMPLES = 400


def mix_scene(
    manifest: Path, impulse_response_path: Path, speech_spl: float, pause_s: float
) -> tuple[np.ndarray, list]:
    """Return audio in which 1.0 is 0 dB SPL, and (label, start_s, end_s) for each target."""
    sampler = ClipSampler(manifest, np.random.default_rng(0))
    impulse_response = read_audio(impulse_response_path)[: RATE_HZ // 2]
    segments = []
    spans = []

    def get_duration_s() -> float:
        return sum(map(len, segments)) / RATE_HZ

    def add_clips(kind: str, spl: float, deviation_db: float, duration_s: float) -> None:
        end_s = get_duration_s() + duration_s
        while get_duration_s() < end_s:
            audio = oaconvolve(sampler.sample_clip(kind)[: 4 * RATE_HZ], impulse_response)
            segments.append(scale_to_spl(audio, sampler.rng.normal(spl, deviation_db)))

    add_clips("speech", speech_spl, 2, 120)
    add_clips("household", 57, 7, 60)
    add_clips("bang", 78, 4, 6)
    for index in range(TARGET_COUNT):
        add_clips("speech", speech_spl, 2, 20)
        segments.append(np.zeros(int(pause_s * RATE_HZ), np.float32))
        label = TARGET_LABELS[index % 2]
        start_s = get_duration_s()
        add_clips(label, TARGET_SPL[label], 2, 0.01)
        spans.append((label, start_s, get_duration_s()))
        segments.append(np.zeros(3 * RATE_HZ, np.float32))
    audio = np.concatenate(segments)
    background = sampler.sample_clip("background")
    audio += np.resize(background, len(audio)) * 10 ** (BACKGROUND_SPL / 20) / background.std()
    return audio + sampler.rng.standard_normal(len(audio), "f") * 10 ** (SELF_NOISE_SPL / 20), spans


def scale_and_clip(audio: np.ndarray, full_scale_spl: float = 110) -> np.ndarray:
    return np.clip(audio / 10 ** (full_scale_spl / 20), -1, 1)


def apply_frame_gain(audio: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return audio * np.interp(np.arange(len(audio)) / FRAME_SAMPLES, np.arange(len(gain)), gain)


def apply_compressor(audio: np.ndarray, ratio: float, release_db_per_s: float) -> np.ndarray:
    """Compress towards -20 dBFS by `ratio`, with up to 30 dB of gain and an instant attack."""
    level_db = 10 * np.log10(compute_frame_power(audio) + 1e-12)
    target_gain_db = np.minimum((-20 - level_db) * (1 - 1 / ratio), 30)
    release_db = np.arange(len(level_db)) * release_db_per_s * FRAME_SAMPLES / RATE_HZ
    gain_db = np.minimum.accumulate(target_gain_db - release_db) + release_db
    return apply_frame_gain(audio, 10 ** (gain_db / 20))


def apply_gate(audio: np.ndarray, threshold_spl: float = 42) -> np.ndarray:
    is_above = 10 * np.log10(compute_frame_power(audio) + 1e-12) > threshold_spl
    return apply_frame_gain(audio, 1.0 * (np.convolve(is_above, np.ones(8))[: len(is_above)] > 0))


def apply_telephone_band(audio: np.ndarray) -> np.ndarray:
    return resample_poly(resample_poly(audio, 1, 2), 2, 1)


def apply_ffmpeg_filter(audio: np.ndarray, filter_graph: str) -> np.ndarray:
    format_options = ["-f", "f32le", "-ar", str(RATE_HZ), "-ac", "1"]
    input_options = ["-v", "error", *format_options, "-i", "-"]
    command = ["ffmpeg", *input_options, "-af", filter_graph, *format_options, "-"]
    process = subprocess.run(
        command, input=audio.astype("<f4").tobytes(), check=True, capture_output=True
    )
    return np.frombuffer(process.stdout, "<f4")


class Condition(NamedTuple):
    signal_chain: Callable[[np.ndarray], np.ndarray]
    speech_spl: float = 57
    pause_s: float = 2  # before each shout or scream


CONDITIONS = {
    "plain": Condition(scale_and_clip),
    "AGC that only boosts": Condition(lambda x: apply_automatic_gain(scale_and_clip(x, 100))),
    "AGC that levels": Condition(lambda x: apply_compressor(scale_and_clip(x), 100, 6)),
    "4:1 compressor": Condition(lambda x: apply_compressor(scale_and_clip(x), 4, 30)),
    "levelling at 8 kHz": Condition(
        lambda x: apply_telephone_band(apply_compressor(scale_and_clip(x), 100, 15))
    ),
    "gain 40 dB too high": Condition(lambda x: scale_and_clip(x, 70)),
    "gate, after 45 s of silence": Condition(lambda x: scale_and_clip(apply_gate(x)), pause_s=45),
    "gate and levelling, after 45 s": Condition(
        lambda x: apply_compressor(scale_and_clip(apply_gate(x)), 100, 6), pause_s=45
    ),
    "speech at 70 dB": Condition(scale_and_clip, speech_spl=70),
    "speech at 76 dB": Condition(scale_and_clip, speech_spl=76),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with dev.csv and rooms/dev")
    parser.add_argument("--command", default="shoutwatch")
    parser.add_argument(
        "--filter", action="append", default=[], help="one more chain, for ffmpeg -af"
    )
    parser.add_argument("--keep", type=Path, help="leave the recordings in this directory")
    parser.add_argument("--out", type=Path, help="also write the figures here as JSON")
    args = parser.parse_args()

    conditions = dict(CONDITIONS)
    for graph in args.filter:
        conditions[graph] = Condition(
            lambda x, graph=graph: apply_ffmpeg_filter(scale_and_clip(x), graph)
        )
    manifest = args.corpus / "dev.csv"
    impulse_response_path = args.corpus / "rooms/dev/Bedroom.flac"
    command = shlex.split(args.command)
    scenes = {}
    results = {}
    print(f"{f'found, of {TARGET_COUNT}':34} default  --no-loudness")
    with tempfile.TemporaryDirectory() as temporary:
        for index, (name, (chain, speech_spl, pause_s)) in enumerate(conditions.items()):
            if (speech_spl, pause_s) not in scenes:
                scenes[speech_spl, pause_s] = mix_scene(
                    manifest, impulse_response_path, speech_spl, pause_s
                )
            audio, spans = scenes[speech_spl, pause_s]
            path = (args.keep or Path(temporary)) / f"{index:02}.wav"
            soundfile.write(path, np.clip(chain(audio), -1, 1), RATE_HZ, subtype="PCM_16")
            path.with_suffix(".json").write_text(json.dumps({"name": name, "spans": spans}))
            results[name] = [
                count_alerted_spans(spans, scan_alert_times(command, path, *options)).total()
                for options in ((), ("--no-loudness",))
            ]
            print(f"{name[:34]:34}{results[name][0]:8}{results[name][1]:15}", flush=True)
    if args.out:
        args.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
