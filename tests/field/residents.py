"""The residents benchmark: does marking false alerts stop the same baby or pet from alerting again?

Each individual of the manifest gets a home and two recordings. Up to MAX_MARKS alerts of the first
are marked false with `shoutwatch learn`. The second holds other bouts of that individual, and real
shouts and screams in the same room. It is scanned with and without what was learned.
docs/benchmarks.md has the method.
"""

import argparse
import csv
import json
import shlex
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import soundfile
from home import SAME_ROOM_LOSS_DB, SELF_NOISE_SPL, SPL_AT_1M, ClipSampler, scale_to_spl
from scipy.signal import oaconvolve

from field import GRACE_S, RATE_HZ, TARGET_LABELS, compute_cache_key, read_audio

MAX_MARKS = 5
BOUT_COUNT = 24  # in each recording; clips repeat at other levels where there are fewer
TARGET_COUNT = 24
WARM_UP_S = 90
BACKGROUND_SPL = 35
FULL_SCALE_SPL = 112


class RecordingBuilder:
    """Concatenates clips in one room. `spans` has (label, start_s, end_s) for each clip."""

    def __init__(self, impulse_response: np.ndarray, rng: np.random.Generator) -> None:
        self.impulse_response = impulse_response
        self.rng = rng
        self.segments: list[np.ndarray] = []
        self.spans: list[tuple[str, float, float]] = []
        self.duration_s = 0.0

    def add_clip(self, audio: np.ndarray, kind: str, pause_s: float) -> None:
        spl = self.rng.normal(*SPL_AT_1M[kind]) - self.rng.uniform(*SAME_ROOM_LOSS_DB)
        segment = scale_to_spl(oaconvolve(audio, self.impulse_response), spl)
        self.segments.append(np.pad(segment, (0, int(pause_s * RATE_HZ))))
        self.spans.append((kind, self.duration_s, self.duration_s + len(audio) / RATE_HZ))
        self.duration_s += len(self.segments[-1]) / RATE_HZ

    def add_speech(self, sampler: ClipSampler, duration_s: float) -> None:
        end_s = self.duration_s + duration_s
        while self.duration_s < end_s:
            self.add_clip(sampler.sample_clip("speech")[: 8 * RATE_HZ], "speech", 0.2)

    def write(self, path: Path, background: np.ndarray) -> None:
        audio = np.concatenate(self.segments)
        audio += np.resize(background, len(audio)) * 10 ** (BACKGROUND_SPL / 20) / background.std()
        audio += self.rng.standard_normal(len(audio), "f") * 10 ** (SELF_NOISE_SPL / 20)
        audio = np.clip(audio / 10 ** (FULL_SCALE_SPL / 20), -1, 1)
        soundfile.write(path, audio, RATE_HZ, subtype="PCM_16")


def split_by_session(rows: list[dict]) -> tuple[list[dict], list[dict]]:
    """Split `rows` into halves with no session in common, or in the middle of a single session."""
    sessions = sorted({row["session"] for row in rows})
    if len(sessions) == 1:
        return rows[: len(rows) // 2], rows[len(rows) // 2 :]
    first_sessions = set(sessions[1::2])
    first_rows = [row for row in rows if row["session"] in first_sessions]
    second_rows = [row for row in rows if row["session"] not in first_sessions]
    return first_rows, second_rows


def build_recordings(
    residents: Path, manifest: Path, impulse_response_paths: list[Path], directory: Path
) -> dict:
    index_path = directory / "truth.json"
    if index_path.exists():
        return json.loads(index_path.read_text())
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    truth = {}
    rows_by_name = defaultdict(list)
    sampler = ClipSampler(manifest, rng)
    for row in csv.DictReader(residents.open()):
        rows_by_name[row["speaker"]].append(row)
    for index, (name, rows) in enumerate(sorted(rows_by_name.items())):
        impulse_response_path = impulse_response_paths[index % len(impulse_response_paths)]
        impulse_response = read_audio(impulse_response_path)[: RATE_HZ // 2]
        background = sampler.sample_clip("background")
        kind = rows[0]["kind"]
        for day, day_rows in enumerate(split_by_session(rows), 1):
            recording = RecordingBuilder(impulse_response, rng)
            recording.add_speech(sampler, WARM_UP_S)
            for bout, row in enumerate(np.resize(rng.permutation(day_rows), BOUT_COUNT), 1):
                recording.add_clip(
                    read_audio(residents.parent / row["path"]), kind, rng.uniform(2, 5)
                )
                recording.add_speech(sampler, 20 * (bout % 6 == 0))
            for target in range(TARGET_COUNT * (day == 2)):
                if target % 4 < 2:
                    recording.add_speech(sampler, 8)
                else:  # someone may scream while the baby cries
                    bout_audio = read_audio(residents.parent / rng.choice(day_rows)["path"])
                    recording.add_clip(bout_audio, kind, 3)
                label = TARGET_LABELS[target % 2]
                recording.add_clip(sampler.sample_clip(label)[: 4 * RATE_HZ], label, 2.5)
            recording.write(directory / f"{name}-day{day}.wav", background)
        truth[name] = {"kind": kind, "spans": recording.spans}
    index_path.write_text(json.dumps(truth))
    return truth


def scan_alert_times(command: list[str], path: Path, *options: str) -> np.ndarray:
    arguments = [*command, "scan", "--json", *options, str(path)]
    output = subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout
    return np.array([json.loads(line)["alert_s"] for line in output.splitlines()])


def count_alerted_spans(spans: list, alert_times: np.ndarray) -> Counter:
    """Count by label the `spans` that contain one of `alert_times`, allowing GRACE_S."""
    return Counter(
        label
        for label, start_s, end_s in spans
        if ((alert_times > start_s) & (alert_times <= end_s + GRACE_S)).any()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with dev.csv and rooms/dev")
    parser.add_argument("--command", default="shoutwatch")
    parser.add_argument("--options", default="", help="for scan and learn, such as --sensitivity 4")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "resident-scenes")
    parser.add_argument("--no-learning", action="store_true", help="only the column `before`")
    parser.add_argument("--out", type=Path, help="also write the figures here as JSON")
    args = parser.parse_args()

    impulse_response_paths = sorted(args.corpus.glob("rooms/dev/*.flac"))
    manifests = (args.corpus / "residents.csv", args.corpus / "dev.csv")
    directory = args.cache / compute_cache_key(*manifests, Path(__file__), *impulse_response_paths)
    truth = build_recordings(*manifests, impulse_response_paths, directory)
    command = shlex.split(args.command)
    options = shlex.split(args.options)
    counts = defaultdict(Counter)
    totals = Counter()
    for name, home in truth.items():
        day1, day2 = (directory / f"{name}-day{day}.wav" for day in (1, 2))
        alert_times = scan_alert_times(command, day1, *options)
        marks = alert_times[alert_times > WARM_UP_S][:MAX_MARKS]
        before = after = count_alerted_spans(
            home["spans"], scan_alert_times(command, day2, *options)
        )
        if len(marks) and not args.no_learning:
            with tempfile.TemporaryDirectory() as site:
                site_options = [*options, "--site", site]
                at_options = [f"--at={time_s}" for time_s in marks]
                learn = [*command, "learn", str(day1), *at_options, *site_options]
                subprocess.run(learn, check=True, stdout=subprocess.DEVNULL)
                after = count_alerted_spans(
                    home["spans"], scan_alert_times(command, day2, *site_options)
                )
        group = "marked homes" if len(marks) else "other homes"
        for label, count in Counter(span[0] for span in home["spans"]).items():
            if label != "speech":
                row = f"{group}: {'shouts and screams' if label in TARGET_LABELS else 'residents'}"
                for key in [row] if label in TARGET_LABELS else [row, f"  {label}, all homes"]:
                    totals[key] += count
                    counts["before"][key] += before[label]
                    counts["after"][key] += after[label]
    print(f"{len(truth)} homes in {directory}\n{'clips that alert':36}      of  before   after")
    for key in sorted(totals, reverse=True):
        print(f"{key:36}{totals[key]:8}{counts['before'][key]:8}{counts['after'][key]:8}")
    if args.out:
        args.out.write_text(json.dumps({"of": totals, **counts}, indent=1))


if __name__ == "__main__":
    main()
