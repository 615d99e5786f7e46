import numpy as np
import pytest
import soundfile

from shoutwatch.audio import synthesis
from shoutwatch_tools.cli import main
from shoutwatch_tools.reproduce import check_plot_path
from shoutwatch_tools.reproduce.shout.experiment import mix_at_snr, run_experiment


@pytest.fixture
def corpus_directory(tmp_path):
    rows = ["path,label,speaker"]
    for seed in range(3):
        for label, synthesize in (
            ("shout", synthesis.synthesize_shout),
            ("speech", synthesis.synthesize_speech),
        ):
            soundfile.write(tmp_path / f"{label}{seed}.wav", synthesize(seed), 16000)
            rows.append(f"{label}{seed}.wav,{label},actor{seed}")
    (tmp_path / "voices.csv").write_text("\n".join(rows))
    (tmp_path / "noise").mkdir()
    soundfile.write(tmp_path / "noise/fan.wav", synthesis.synthesize_room_noise(6), 16000)
    return tmp_path


def run_with_plot(directory):
    return main(["reproduce", "shout", str(directory), f"--plot={directory / 'eer.png'}"])


def test_command_prints_table_and_writes_plot(corpus_directory, capsys):
    assert run_with_plot(corpus_directory) == 0

    title, header, *rows = capsys.readouterr().out.splitlines()
    rates = np.array([row.split()[-6:] for row in rows], float)
    assert "fan" in title and header.split()[2::2] == ["20", "10", "0", "-10", "-20", "-30"]
    assert [" ".join(row.split()[:-6]) for row in rows[3:10]] == [
        *("FFT 30", "LP + ex. 8", "LP + ex. 12", "LP 12"),
        *("LP + ex. 20", "LP + ex. 30", "WLP + ex. 8"),
    ]
    assert rates.shape == (14, 6) and rates[:, 0].mean() < 5 and rates[:, -1].mean() > 20
    assert (corpus_directory / "eer.png").read_bytes().startswith(b"\x89PNG")
    check_plot_path(corpus_directory / "eer.png")  # a rerun may replace it


def test_plot_does_not_overwrite_other_image(corpus_directory, capsys):
    (corpus_directory / "eer.png").write_bytes(b"\x89PNG of a holiday")
    assert run_with_plot(corpus_directory) == 2
    assert "would be lost" in capsys.readouterr().err


def test_scored_speaker_is_excluded_from_training():
    """The two speakers have swapped labels, so a model of the other speaker must be wrong."""
    voices = {
        "a": {"shout": synthesis.synthesize_shout(0), "speech": synthesis.synthesize_speech(0)},
        "b": {"shout": synthesis.synthesize_speech(1), "speech": synthesis.synthesize_shout(1)},
    }

    error_rates = run_experiment(voices, {"fan": synthesis.synthesize_room_noise(4)})["fan"]

    assert error_rates[:, 0].min() >= 0.5


def test_mix_uses_segmental_snr():
    tone = np.sin(np.arange(160000) * np.pi / 8)
    voice = tone * np.repeat([1, 0.01], 80000)  # 0 and -40 dB: -20 on average

    added_noise = mix_at_snr(voice, tone, snr_db=10) - voice

    assert 20 * np.log10(added_noise.max()) == pytest.approx(-30, abs=0.1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("voices.csv", "path,label\nshout0.wav,shout", "needs a speaker"),
        ("voices.csv", "path,label,speaker\nshout0.wav,shout,a", "from at least two"),
        ("shout1.wav", np.zeros(16000), "shout1.wav: is silent"),
        ("noise/fan.wav", synthesis.synthesize_room_noise(1), "fan.wav needs at least 4 s"),
    ],
)
def test_rejects_invalid_data(corpus_directory, capsys, name, content, message):
    if isinstance(content, str):
        (corpus_directory / name).write_text(content)
    else:
        soundfile.write(corpus_directory / name, content, 16000)

    assert main(["reproduce", "shout", str(corpus_directory)]) == 1
    assert message in capsys.readouterr().err
