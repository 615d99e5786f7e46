from rigs.voices import write_speaker_manifest
from shoutwatch_tools.cli import main


def test_reproduce_prints_table_and_plots_divergences(tmp_path, capsys):
    (tmp_path / "paper").mkdir()
    write_speaker_manifest(tmp_path / "train.csv", range(2))
    write_speaker_manifest(tmp_path / "dev.csv", [2])
    write_speaker_manifest(tmp_path / "paper" / "voices.csv", range(3, 9), "scream")
    plot_path = tmp_path / "kl.png"
    arguments = ["reproduce", "speakers", str(tmp_path), "--components=8", f"--plot={plot_path}"]
    assert main(arguments) == 0
    rows = [line.split("|")[1:] for line in capsys.readouterr().out.splitlines() if "->" in line]
    rates = {row[0].strip(): float(row[3].split()[0]) for row in rows[1:]}
    assert len(rates) == 6
    assert max(rates["speech -> speech"], rates["scream -> scream"]) < rates["speech -> scream"]
    assert plot_path.read_bytes().startswith(b"\x89PNG")
