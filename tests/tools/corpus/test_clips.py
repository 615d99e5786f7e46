import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoutwatch.audio.files import read_audio
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import LABELS, Clip, read_clips
from shoutwatch_tools.corpus.intervals import reserve_interval
from shoutwatch_tools.corpus.split import split_by_group
from shoutwatch_tools.corpus.table import read_table, write_table

fast_settings = settings(max_examples=60, derandomize=True, deadline=None)


def test_spans_are_slices_of_file(write_recording):
    path = write_recording("long.wav", 80)
    full_audio = read_audio(path)
    spans_s = [(60, 70), (0, 1), (30, 66.5), (32.768, 33), (79, 81)]
    clips = [Clip(path, "other", start_s=start, end_s=end) for start, end in spans_s]
    *span_audio, unsliced_audio = read_clips([*clips, Clip(path, "other")])
    assert np.array_equal(unsliced_audio, full_audio)
    for audio, clip, (start, end) in zip(span_audio, clips, spans_s, strict=True):
        assert np.array_equal(audio, full_audio[round(start * 16_000) : round(end * 16_000)])
        assert np.array_equal(audio, clip.read())
    with pytest.raises(ShoutwatchError, match="ends at 80 s"):
        Clip(path, "other", start_s=90, end_s=91).read()


def test_freesound_clips_have_same_group():
    names = {"esc10": "2-7913-B.ogg", "esc50": "4-7913-A-44.wav", "urbansound8k": "7913-3-1-0.wav"}
    clips = [Clip(Path(name), "other", source=name, original=names[name]) for name in names]
    assert len({clip.group for clip in clips}) == 1
    first, second = (Clip(Path(name), "other") for name in ("2024-1-5-3.wav", "2024-1-5-4.wav"))
    assert first.group != second.group


@fast_settings
@given(
    st.lists(st.tuples(st.sampled_from(LABELS), st.sampled_from("abcde"), st.sampled_from("xy")))
)
def test_split_keeps_groups_and_labels(rows):
    clips = [
        Clip(Path(str(index)), label, speaker=speaker, source=source)
        for index, (label, speaker, source) in enumerate(rows)
    ]
    train, validation = split_by_group(clips)
    assert Counter(train + validation) == Counter(clips)
    assert {clip.speaker for clip in train}.isdisjoint(clip.speaker for clip in validation)
    assert {clip.label for clip in train} == {clip.label for clip in clips}
    assert set(split_by_group(clips[::-1])[1]) == set(validation)


def test_split_is_stratified_and_seeded():
    sizes = {("a", "shout"): 20, ("a", "other"): 200, ("b", "other"): 50, ("b", "scream"): 2}
    clips = [
        Clip(Path(f"{source}{label}{n}"), label, source=source)
        for (source, label), size in sizes.items()
        for n in range(size)
    ]
    validation_counts = Counter((clip.source, clip.label) for clip in split_by_group(clips)[1])
    assert validation_counts == dict(zip(sizes, (4, 40, 10, 1), strict=True))
    assert split_by_group(clips, seed=1) != split_by_group(clips)


@fast_settings
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10))))
def test_reserve_interval_returns_free_intervals(intervals):
    reserved = []
    covered = set()
    for start, length in intervals:
        requested = set(range(start, start + length))
        free_intervals = reserve_interval(reserved, start, start + length)
        free_seconds = [second for interval in free_intervals for second in range(*interval)]
        assert free_seconds == sorted(requested - covered)
        covered |= requested


def test_formula_escaping_round_trips(tmp_path):
    names = ["=1+1", "+a", "-b.wav", "@c", "'=d", "'e", 'f,"g"', "ok;=1+1;x", "a;'=b", 'a;\t"@b']
    text = io.StringIO()
    write_table(text, ["name", "level"], ({"name": name, "level": -3.5} for name in names))
    for name, level in list(csv.reader(io.StringIO(text.getvalue())))[1:]:
        assert not re.search(r'(^|[;\t])[\s"]*[=+\-@]', name) and level == "-3.5"
    (tmp_path / "names.csv").write_text(text.getvalue())
    assert [row["name"] for row in read_table(tmp_path / "names.csv", ["name"])] == names
