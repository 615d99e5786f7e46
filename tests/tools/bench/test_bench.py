import re

import numpy as np
import pytest
import soundfile

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch_tools.bench import scan_cost
from shoutwatch_tools.bench.day import QUIET_CALL_RATE, profile_day
from shoutwatch_tools.bench.yamnet import WINDOW_SAMPLES, Yamnet
from shoutwatch_tools.cli import main
from shoutwatch_tools.commands import bench
from shoutwatch_tools.commands.bench import format_comparison_table, format_costs_with_ratios
from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.to_tflite import to_tflite


def write_peak_model(path, sample_count=WINDOW_SAMPLES):
    """Write a model with YAMNet's input shape, whose output is the largest sample."""
    graph = Graph()
    graph.output("peak", ops.amax(graph.input("audio", (sample_count,)), 0, keepdims=True))
    path.write_bytes(to_tflite(graph))
    return path


def test_yamnet_processes_each_sample_once(tmp_path):
    yamnet = Yamnet(write_peak_model(tmp_path / "peak.tflite"))
    ramp = np.arange(3 * WINDOW_SAMPLES + 99, dtype=np.float32)
    peaks = [peak[0] for chunk in np.array_split(ramp, 7) for peak in yamnet.feed(chunk)]
    assert peaks == [WINDOW_SAMPLES * n - 1 for n in (1, 2, 3)]


def test_ratios_are_relative_to_last_column():
    rows = {"cpu": format_costs_with_ratios([1, 4], has_baseline=True)}
    assert format_comparison_table(["ours", "theirs"], rows).splitlines() == [
        "|     | ours         | theirs |",
        "| --- | ------------ | ------ |",
        "| cpu | 1.00 (0.25x) | 4.00   |",
    ]


def test_day_cost_weights_scenes_by_graph_calls(tmp_path):
    noise = synthesis.synthesize_room_noise(40)
    soundfile.write(tmp_path / "night.wav", noise, RATE_HZ)
    speech = np.resize(np.pad(synthesis.synthesize_speech(), (0, RATE_HZ // 2)), len(noise))
    soundfile.write(tmp_path / "talk.wav", noise + speech, RATE_HZ)
    day = profile_day(load_bundle("default"), tmp_path)
    assert 0.5 < day.call_rate < 0.6
    costs = day.interpolate_costs([QUIET_CALL_RATE, 7], [day.active_call_rate, 7])
    assert costs == pytest.approx([day.call_rate, 7])


def test_measures_scan_and_live_processes(tmp_path, capsys, monkeypatch):
    pytest.importorskip("alsaaudio")
    scenes = {"shouting": bench.synthesize_scenes()["shouting"]}
    monkeypatch.setattr(bench, "synthesize_scenes", lambda: scenes)
    monkeypatch.setattr(scan_cost, "REPEAT_COUNT", 1)
    yamnet = write_peak_model(tmp_path / "peak.tflite")
    arguments = ["--yamnet", str(yamnet), "--model", "paper:tflite-int", "--seconds", "1"]
    assert main(["bench", *arguments]) == 0
    header, _, *lines = (re.split(r" *\| *", n)[1:-1] for n in capsys.readouterr().out.splitlines())
    assert header == ["", "paper tflite-int", "input alone", "YAMNet"]
    rows = {name: [float(cell.split()[0]) for cell in cells] for name, *cells in lines}
    assert len(rows) == 6
    assert all(cpu > 0 for cpu in rows["live, shouting: CPU ms/s"])
    assert all(10 < megabytes < 500 for megabytes in rows["live: peak RSS, MB"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--yamnet", "missing.tflite"], 1, "missing.tflite: not YAMNet"),
        (["--yamnet", "other.tflite"], 1, "not 15600 samples"),
        (["--model", "nowhere"], 1, "nowhere: not a model"),
        (["--audio", "missing.wav"], 1, "missing.wav"),
        (["--day", "missing"], 1, "missing: its WAV files need"),
        (["--seconds", "nan"], 2, "--seconds"),
    ],
)
def test_rejects_invalid_arguments(arguments, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_peak_model(tmp_path / "other.tflite", 100)
    assert main(["bench", "--only", "scan", *arguments]) == status
    assert message in capsys.readouterr().err
