import pytest

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus import table
from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.labels import parse_label_map
from shoutwatch_tools.corpus.manifest import read_manifest


@pytest.fixture
def parse_manifest(tmp_path, write_recording):
    write_recording("clips/zoë 1.wav")
    write_recording("clips/b.wav")
    write_recording("yard.wav", 70)

    def parse_text(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "labels.csv")

    return parse_text


def get_spans(clips):
    return [(clip.label, clip.kind, clip.start_s, clip.end_s) for clip in clips]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,kind\nclips/zoë 1.wav,scream,\nclips/b.wav,other,dog\n",
        "\ufeffpath;label;kind\r\nclips\\zoë 1.wav;scream;\r\nclips\\b.wav;other;dog\r\n",
        "Yard, May;;\n;;\nPATH;Label;Kind\nclips/zoë 1.wav;SCREAM\n;;\nclips/b.wav;Other;Dog\n;;",
        "sep=;\npath;label\nclips/zoë 1.wav;screams\npath;label\nclips/b.wav;other: dog\n",
        "\tlabel\tFile name\tnotes\r\tscream\tclips/zoë 1.wav\ta, b\r\tother/dog\t./clips/b.wav\r",
        'path, label , kind\n "clips/zoë 1.wav" , scream\nclips/b.wav , other , dog\n',
        'path,label\nclips/zoe\u0308 1.wav,scream\n"""clips\\b.wav""",other:dog\n',
        "path,label\nclips/zoë 1.wav,scream\nclips/b.wav,other:dog\nclips/b.wav,other:dog\n",
    ],
)
def test_reads_csv_dialects(parse_manifest, tmp_path, text):
    assert parse_manifest(text) == [
        Clip(tmp_path / "clips/zoë 1.wav", "scream"),
        Clip(tmp_path / "clips/b.wav", "other", "dog"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,label,start_s,end_s\nyard.wav,shout,2.5,62.125",
        "path;label;start_s;end_s\nyard.wav;shout;2,5;62,125",
        "path,label,Start (s),End (s)\nyard.wav,shout,2.5 s,6.2125E+01",
        *(
            f"path,label,{names}\nyard.wav,shout,2.5,62.125"
            for names in (
                "tmin,tmax",
                "onset,offset",
                "Begin Time (s),End Time (s)",
                "t_start,t_end",
                "start_seconds,end_seconds",
                "startTime,endTime",
            )
        ),
        "path,label,start_ms,end_ms\nyard.wav,shout,2500,62125",
        "path,label,start,duration\nyard.wav,shout,2.5,59.625",
        "path,label,offset,duration\nyard.wav,shout,2.5,59.625",
        "filename\tonset\toffset\tevent_label\nyard.wav\t2.5\t62.125\tshout",
        "path,label,start,end\nyard.wav,shout,0:02.5,00:01:02.125",
    ],
)
def test_parses_time_formats(parse_manifest, text):
    assert get_spans(parse_manifest(text)) == [("shout", "", 2.5, 62.125)]


def test_reports_all_invalid_rows(parse_manifest, tmp_path, write_recording):
    (tmp_path / "phone.m4a").write_bytes(b"\0\0\0\x18ftypM4A " + bytes(64))
    write_recording("empty.wav", 0)
    rows = {
        "gone.wav,shout": "no file 'gone.wav'",
        "yard.wav,yell": "unknown label 'yell'",
        "yard.wav,shout/scream": "unknown label",
        "yard.wav,": "no label",
        ",shout": "no path",
        "yard.wav,shout,5,": "both start_s and end_s",
        "yard.wav,shout,5,4": "before its start",
        "yard.wav,shout,6,6": "only a point",
        "yard.wav,shout,60,90": "past the end",
        "yard.wav,shout,-1,nan": "not a time",
        'yard.wav,shout,1,"1,234"': "ambiguous",
        "yard.wav,shout,1,5,2,5": "more cells",
        "yard.wav,scream": "needs start_s and end_s",
        "phone.m4a,shout": "not a recording",
        "empty.wav,other": "at least 0.05 s",
        "clips/b.wav,speech": "speech here, but other in row 2",
    }
    with pytest.raises(ShoutwatchError) as error_info:
        parse_manifest("\n".join(["path,label,start_s,end_s", "clips/b.wav,other", *rows]))
    lines = str(error_info.value).splitlines()[1:]
    for row_number, (line, message) in enumerate(zip(lines, rows.values(), strict=True), 3):
        assert f"row {row_number}: " in line and message in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row names the columns path and label"),
        ("path,label\n", "no labelled recordings"),
        ("path,label,Label\nyard.wav,shout,other", "two columns are named label"),
        ("path,label,start_sample,end_sample\nyard.wav,shout,1,2", "the column start_sample"),
        ("path,label,onset\nyard.wav,shout,1", "cannot use the column onset"),
        ("path,label,start,onset,end\nyard.wav,shout,1,2,3", "both start and onset"),
        (
            "path,label,von,bis\nyard.wav,shout,1,2\nyard.wav,shout,5,6",
            "also in row 2, with no span",
        ),
        ('path,label,notes\nyard.wav,shout,"loud\nclips/b.wav,other,\n', "row 2: a quote"),
    ],
)
def test_rejects_ambiguous_table(parse_manifest, text, message):
    with pytest.raises(ShoutwatchError, match=message):
        parse_manifest(text)


def test_rejects_non_utf8_and_oversized_files(parse_manifest, monkeypatch):
    with pytest.raises(ShoutwatchError, match="CSV UTF-8"):
        parse_manifest("path,label\nclips/zoë 1.wav,scream", "cp1252")
    monkeypatch.setattr(table, "MAX_TEXT_BYTES", 10)
    with pytest.raises(ShoutwatchError, match="larger than"):
        parse_manifest("path,label\nyard.wav,other")


@pytest.mark.parametrize("path", [r"C:\Me\yard.wav", r"\\nas\x\yard.wav", "YARD.WAV", "~1.wav"])
def test_missing_path_error_names_base_directory(parse_manifest, tmp_path, path):
    with pytest.raises(ShoutwatchError) as error_info:
        parse_manifest(f"path,label\n{path},other")
    assert f"no file '{path}'; write its path relative to {tmp_path}" in str(error_info.value)


def test_invalid_first_label_is_not_a_heading(tmp_path, write_recording):
    write_recording("yard.wav", 9)
    (tmp_path / "yard.txt").write_text("about 1\t2\tyell\n3\t4\tyell\n")
    with pytest.raises(ShoutwatchError, match="line 1"):
        read_manifest(tmp_path / "yard.txt", parse_label_map("yell=shout"))


def test_duration_column_alone_is_not_a_span(parse_manifest):
    assert get_spans(parse_manifest("path,label,duration\nyard.wav,other,70")) == [
        ("other", "", None, None)
    ]


def test_label_map_applies_to_all_formats(tmp_path, write_recording):
    label_map = parse_label_map(
        "Yell,holler=shout,dog=other,Baby cry, infant cry=other: baby,unsure=skip"
    )
    write_recording("site/other/yard.wav", 20)
    annotations = [
        ("1", "2", "YELL"),
        ("3", "4", "dog"),
        ("5", "6", "unsure"),
        ("7", "7", "unsure"),
    ]
    annotations.append(("19", "20", "Baby cry, infant cry"))
    (tmp_path / "site/other/yard.txt").write_text("\n".join(map("\t".join, annotations)))
    rows = [
        "site/other/yard.wav;" + ";".join(annotation)
        for annotation in [*annotations, ("", "", "other")]
    ]
    (tmp_path / "m.csv").write_text("\n".join(["path;start;end;label", *rows]))
    expected = [("shout", "yell", 1, 2), ("other", "dog", 3, 4), ("other", "baby", 19, 20)]
    expected += [("other", "", *remainder) for remainder in ((0, 1), (2, 3), (4, 5), (6, 19))]
    for data in ("m.csv", "site"):
        assert get_spans(read_manifest(tmp_path / data, label_map)) == expected
    for name in ("holler/a.wav", "unsure/b.wav", "cats/c.wav", "scream/d.wav", "unsorted/e.wav"):
        write_recording(f"sorted/{name}")
    clips = read_manifest(tmp_path / "sorted", label_map | parse_label_map("*=other"))
    assert [row[:2] for row in get_spans(clips)] == [
        ("other", "cats"),
        ("shout", "holler"),
        ("scream", ""),
    ]


@pytest.mark.parametrize("text", ["", "yell", "yell=?", "yell=shout,dog"])
def test_rejects_invalid_label_map(text):
    with pytest.raises(ValueError, match="shout"):
        parse_label_map(text)


def test_detects_recordings_by_content(tmp_path, write_recording):
    write_recording("site/other/a.wav").rename(tmp_path / "site/other/camera.dav")
    (tmp_path / "site/other/Thumbs.db").write_bytes(bytes(range(256)) * 40)
    assert [clip.path.name for clip in read_manifest(tmp_path / "site")] == ["camera.dav"]


def test_reads_speakers_and_terms(parse_manifest, tmp_path):
    (tmp_path / "sources.csv").write_text("Source;Terms\nYard;Open\n")
    first, second = parse_manifest(
        "path,label,speaker,sex,source\nyard.wav,shout,Ana,Female,yard\nclips/b.wav,speech,ANA,,x"
    )
    assert (first.speaker, first.sex, first.terms) == ("Ana", "f", "open")
    assert (second.group, second.terms) == (first.group, "unstated")


def test_row_without_span_labels_remainder(parse_manifest):
    rows = "yard.wav,other\nyard.wav,speech,10,30\nyard.wav,scream,20,22\nyard.wav,shout,69,70.5"
    assert get_spans(parse_manifest("path,label,start_s,end_s\n" + rows)) == [
        ("other", "", 0, 10),
        ("other", "", 30, 69),
        ("speech", "", 10, 20),
        ("speech", "", 22, 30),
        ("scream", "", 20, 22),
        ("shout", "", 69, 70),
    ]


def test_directory_ignores_unrelated_files(tmp_path, write_recording, caplog):
    for name in ("Screams/a.WAV", "other/b.flac", "other/Dog/may/c.wav", "unsorted/d.wav"):
        write_recording(name)
    for name in ("_unsure/e.wav", "other/.trash/f.wav"):
        write_recording(name)
    for name in ("other/._b.flac", "other/Thumbs.db", "other/b.txt", "other/b.json", "notes.txt"):
        (tmp_path / name).write_text("2 dogs, at 3 a.m.")
    (tmp_path / "shout").mkdir()
    (tmp_path / "other/Dog/loop").symlink_to(tmp_path / "other")
    clips = [(clip.path.name, clip.label, clip.kind) for clip in read_manifest(tmp_path)]
    assert clips == [("a.WAV", "scream", ""), ("b.flac", "other", ""), ("c.wav", "other", "dog")]
    assert "excluded 1 recordings" in caplog.text


def test_directory_reports_all_invalid_recordings(tmp_path, write_recording):
    write_recording("scraem/a.wav")
    write_recording("other/b.wav").write_bytes(b"not audio")
    (tmp_path / "other/renamed.txt").write_text("1\t2\tscream\n")
    with pytest.raises(ShoutwatchError) as error_info:
        read_manifest(tmp_path)
    for message in (
        "scraem/: unknown label",
        "b.wav: not a recording",
        "renamed.txt: labels, but no",
    ):
        assert message in str(error_info.value)


@pytest.mark.parametrize(
    "text",
    [
        "1.500000\t3.000000\tscream\n5.000000\t6.250000\tother: dog\n",
        "\ufeff1,500000\t3,000000\tScream\r\n\\\t200,0\t4000,0\r\n\r\n5,0\t6,25\tOther/Dog \r\n",
        "1.5 3 scream\n5   6.25 other: dog",
        'Yard\nstart;end;label\n"1,5";"3";"scream"\n5;6,25E+00;other: dog',
    ],
)
def test_reads_audacity_labels(tmp_path, write_recording, text):
    write_recording("yard.flac", 10)
    (tmp_path / "yard.txt").write_bytes(text.encode())
    expected = [("scream", "", 1.5, 3), ("other", "dog", 5, 6.25)]
    assert get_spans(read_manifest(tmp_path / "yard.txt")) == expected
    assert get_spans(read_manifest(tmp_path)) == expected


@pytest.mark.parametrize(("directory", "remainder"), [("other", [(0, 2), (3, 10)]), ("scream", [])])
def test_unannotated_remainder_is_never_scream(tmp_path, write_recording, directory, remainder):
    write_recording(f"{directory}/yard.wav", 10).with_suffix(".txt").write_text("2\t3\tscream\n")
    expected = [("scream", "", 2, 3), *(("other", "", *times) for times in remainder)]
    assert get_spans(read_manifest(tmp_path)) == expected


def test_reports_invalid_audacity_lines(tmp_path, write_recording):
    write_recording("yard.wav", 10).with_suffix(".txt").write_text(
        "1\t2\tdog\n3\t3\tshout\n4\t5\t\nhm\n"
    )
    message_pattern = (
        "line 1: unknown label.*line 2: marks only a point.*line 3: no label.*line 4: 'hm'"
    )
    with pytest.raises(ShoutwatchError, match=f"(?s)yard.txt, {message_pattern}"):
        read_manifest(tmp_path)
