import csv
import tracemalloc

import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter

from shoutwatch.audio import RATE_HZ
from shoutwatch_tools.analysis.measurement import compute_statistics, measure_clips
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.acoustic_measures import (
    F0_CEILING_HZ,
    compute_frame_levels_db,
    compute_measures,
    estimate_silence_level_db,
)
from shoutwatch_tools.corpus.clip import Clip

TIME_S = np.arange(RATE_HZ) / RATE_HZ


def generate_noise(level_dbfs, duration_s=1.0):
    return np.random.default_rng(0).normal(0, 10 ** (level_dbfs / 20), round(duration_s * RATE_HZ))


def synthesize_voice(f0_hz, level_dbfs=-20):
    wave = sum(np.sin(2 * np.pi * k * f0_hz * TIME_S) / k for k in range(1, int(7800 / f0_hz) + 1))
    return wave / wave.std() * 10 ** (level_dbfs / 20)


def add_noise_floor(signal, floor_dbfs=-60):
    padded = np.pad(signal, RATE_HZ // 2)
    return padded + generate_noise(floor_dbfs, len(padded) / RATE_HZ)


def measure_audio(audio, ceiling_hz=F0_CEILING_HZ):
    silence_db = estimate_silence_level_db(compute_frame_levels_db(audio))
    return compute_statistics(compute_measures(audio, silence_db, ceiling_hz))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("f0_hz", [70, 130, 420, 900, 1500, 2300])
def test_estimates_f0_across_range(f0_hz):
    statistics = measure_audio(add_noise_floor(synthesize_voice(f0_hz)))
    assert statistics["f0_mean_hz"] == pytest.approx(f0_hz, rel=0.01)


def test_paper_f0_ceiling_halves_high_pitch():
    assert measure_audio(synthesize_voice(1100), 600)["f0_median_hz"] <= 551


def test_vibrato_f0_rsd_matches_sine():
    phase = 2 * np.pi * np.cumsum(800 * (1 + 0.1 * np.sin(2 * np.pi * 2 * TIME_S))) / RATE_HZ
    assert measure_audio(0.1 * np.sin(phase))["f0_rsd_percent"] == pytest.approx(7.07, abs=0.4)


def test_f0_jump_requires_high_level():
    speech = np.tile(synthesize_voice(120), 2)
    quiet_jump = measure_audio(np.r_[speech, synthesize_voice(2000, -32)])
    loud_jump = measure_audio(np.r_[speech, synthesize_voice(1200, -10)])
    assert quiet_jump["f0_mean_hz"] == pytest.approx(120, abs=15)
    assert loud_jump["f0_mean_hz"] == pytest.approx(480, rel=0.05)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.05, 0), (1, 0.1)])
def test_energy_ignores_gain_and_dc_offset(gain, offset):
    audio = gain * add_noise_floor(synthesize_voice(200, -20), -55) + offset
    assert measure_audio(audio)["energy_mean_db"] == pytest.approx(35, abs=0.7)


@pytest.mark.parametrize(
    "audio",
    [
        synthesize_voice(300),
        np.pad(synthesize_voice(300), RATE_HZ),
        synthesize_voice(300) * np.exp(-8 * TIME_S),
    ],
    ids=["trimmed", "digital zeros", "decaying"],
)
def test_energy_requires_silence(audio):
    assert estimate_silence_level_db(compute_frame_levels_db(audio)) is None
    assert "energy_mean_db" not in measure_audio(audio)


@pytest.mark.parametrize("formants_hz", [(730, 1090, 2440), (400, 2000, 2800)])
def test_formants_match_filter_resonances(formants_hz):
    vowel = lfilter([1], [1, -0.97], np.arange(RATE_HZ) % 160 == 0)
    for hz in (*formants_hz, 3600):
        pole = np.exp((-np.pi * 90 + 2j * np.pi * hz) / RATE_HZ)
        vowel = lfilter([1], np.poly([pole, pole.conjugate()]).real, vowel)
    statistics = measure_audio(0.1 * (vowel - vowel.mean()) / vowel.std())
    assert [statistics[f"f{n}_hz"] for n in (1, 2, 3)] == pytest.approx(formants_hz, rel=0.05)


@pytest.mark.parametrize("slope", [-9, -3, 0, 4])
def test_slope_matches_shaped_noise(slope):
    hz = np.fft.rfftfreq(4 * RATE_HZ, 1 / RATE_HZ).clip(150)
    audio = np.fft.irfft(
        np.fft.rfft(generate_noise(-30, 4)) * 10 ** (slope * np.log2(hz / 1000) / 20)
    )
    assert measure_audio(audio)["slope_db_per_octave"] == pytest.approx(slope, abs=0.25)


def test_writes_escaped_tables_and_report(tmp_path):
    soundfile.write(
        tmp_path / "a.wav",
        add_noise_floor(np.r_[synthesize_voice(150), synthesize_voice(900)]),
        RATE_HZ,
    )
    soundfile.write(tmp_path / "b.wav", synthesize_voice(700), RATE_HZ)
    soundfile.write(tmp_path / "c.wav", np.zeros(10), RATE_HZ)
    (tmp_path / "m.csv").write_text(
        "path,label,speaker,start_s,end_s\na.wav,speech,ana,0.6,1.4\na.wav,scream,ana,1.6,2.4\n"
        "b.wav,scream,=<b>$x^$,,\n"
    )
    output_directory = tmp_path / "out"
    inputs = [str(tmp_path / "m.csv"), str(tmp_path / "c.wav")]
    assert main(["analyze", *inputs, f"--out={output_directory}"]) == 0
    groups = {
        (row["speaker"], row["label"]): row
        for row in read_csv_rows(output_directory / "groups.csv")
    }
    assert groups["ana", "scream"]["f0_median_hz"] == "900"
    assert float(groups["ana", "speech"]["energy_mean_db"]) == pytest.approx(40, abs=0.5)
    assert groups["'=<b>$x^$", "scream"]["energy_mean_db"] == ""
    notes = [row["note"] for row in read_csv_rows(output_directory / "recordings.csv")]
    assert notes[2].startswith("no silence")
    assert notes[3] == "too short to measure"
    page = (output_directory / "report.html").read_text()
    assert page.count("data:image/png") == 2
    assert "<b>" not in page


def test_reports_non_audio_file(tmp_path, capsys):
    (tmp_path / "a.wav").write_text("hello")
    assert main(["analyze", str(tmp_path / "a.wav"), f"--out={tmp_path}"]) == 1
    assert "a.wav: not a recording" in capsys.readouterr().err


def test_overwrites_only_generated_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # it is slow
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", synthesize_voice(700), RATE_HZ)
    table = tmp_path / "recordings.csv"
    table.write_text(labels := "path,label,speaker\na.wav,scream,\x1b[2Jana\n")
    assert main(["analyze", "recordings.csv", "--out", "."]) == 2
    assert table.read_text() == labels
    assert [main(["analyze", "recordings.csv", "--out", "out"]) for _ in range(2)] == [0, 0]
    assert "\x1b" not in capsys.readouterr().out


def test_chunked_analysis_matches_unchunked(tmp_path):
    """The hum is far below the voice, but is the loudest sound in its own chunks."""
    leading_audio = np.r_[
        add_noise_floor(synthesize_voice(300), -70),
        generate_noise(-70, 38) + np.tile(synthesize_voice(100, -65), 38),
    ]

    def analyze_recording(minutes):
        background = generate_noise(-70, 60 * minutes - 42)
        soundfile.write(
            tmp_path / "a.wav",
            np.r_[leading_audio, background, add_noise_floor(synthesize_voice(500), -70)],
            RATE_HZ,
        )
        tracemalloc.start()
        (recording,), _ = measure_clips([Clip(tmp_path / "a.wav", "other")])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return compute_statistics(recording.measures), peak_bytes

    long_statistics, long_peak_bytes = analyze_recording(10)
    statistics, peak_bytes = analyze_recording(2)
    expected = measure_audio(soundfile.read(tmp_path / "a.wav")[0])
    for name in ("f0_mean_hz", "energy_mean_db", "slope_db_per_octave"):
        assert [statistics[name], long_statistics[name]] == pytest.approx(
            [expected[name]] * 2, rel=0.02
        )
    assert statistics["f0_mean_hz"] == pytest.approx(400, abs=5)
    assert long_peak_bytes < peak_bytes + 5e6
