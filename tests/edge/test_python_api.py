"""What `import shoutwatch` offers, and the examples that the manual gives or has given."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import shoutwatch
from shoutwatch.audio import synthesis

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def scream_audio(tmp_path, monkeypatch):
    audio = synthesis.synthesize_room_noise(8)
    audio[32_000:][: len(synthesis.synthesize_scream())] += synthesis.synthesize_scream()
    monkeypatch.chdir(tmp_path)
    soundfile.write("yard.wav", audio, 16_000, "FLOAT")
    return audio


def run_examples(markdown_path):
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", markdown_path.read_text(), re.S):
        exec(example, namespace)
    return namespace


def test_file_and_array_give_same_events(scream_audio):
    (event,) = shoutwatch.scan("yard.wav")
    assert event.label == "scream" and 2 < event.alert_s < 4
    assert shoutwatch.scan(shoutwatch.read(Path("yard.wav"))) == [event]
    stereo = np.outer(soxr.resample(scream_audio, 16_000, 44_100), [32_767, 32_767]).astype(
        np.int16
    )
    (resampled_event,) = shoutwatch.scan(stereo, 44_100, sensitivity=3, loudness=False)
    assert resampled_event.level_dbfs == pytest.approx(event.level_dbfs, abs=0.5)
    assert max(score.best for score in shoutwatch.scores("yard.wav")) == event.peak_score


def test_truncated_file_raises_with_partial_results(scream_audio):
    soundfile.write("a.flac", scream_audio, 16_000)
    Path("a.flac").write_bytes(Path("a.flac").read_bytes()[:-15_000])
    with pytest.raises(shoutwatch.IncompleteScan, match=r"a\.flac") as error_info:
        shoutwatch.scan("a.flac")
    assert [event.label for event in error_info.value.found] == ["scream"]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["missing.wav"], {}, "No such file"),
        (["yard.wav"], {"sensitivity": 9}, "1 to 5"),
        (["yard.wav"], {"model": Path("nowhere")}, "not a model"),
        ([np.zeros((2, 16_000))], {}, "samples, channels"),
        ([[1, 2, 3]], {}, "int64"),
        ([np.zeros(99), 44.1], {}, "44.1 Hz"),
    ],
)
def test_rejects_invalid_arguments(scream_audio, arguments, options, cause):
    with pytest.raises(shoutwatch.ShoutwatchError, match=cause):
        shoutwatch.scan(*arguments, **options)


def test_imports_are_lazy():
    script = "import sys, {}; print(*sys.modules)"
    for module, forbidden_modules in (
        ("shoutwatch", {"numpy", "av"}),
        ("shoutwatch.commands.run", {"av"}),
    ):
        loaded_modules = subprocess.check_output(
            [sys.executable, "-c", script.format(module)], text=True
        )
        assert module in loaded_modules.split() and not forbidden_modules & set(
            loaded_modules.split()
        )


def test_manual_example_runs(scream_audio, capsys):
    run_examples(ROOT / "docs" / "api.md")
    assert "scream" in capsys.readouterr().out
