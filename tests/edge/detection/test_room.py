"""What the room tracker learns from levels and classes. test_loudness.py uses real audio."""

import json

import numpy as np
import pytest

from shoutwatch.detection.room import RoomCalibration, RoomLevelTracker
from shoutwatch.detection.room_store import RoomLevelStore

BLOCKS_PER_MINUTE = 250
FLOOR_DB, SPEECH_DB, SILENCE_DB = -70.0, -45.0, -108.0


def add_speech(room, minutes, level_db=SPEECH_DB, floor_db=FLOOR_DB, seed=0):
    """Add phrases of 2 s whose levels vary by 4 dB, with short pauses."""
    phrase_count = round(minutes * BLOCKS_PER_MINUTE / 10)
    for phrase_db in np.random.default_rng(seed).normal(level_db, 4, phrase_count):
        for _ in range(8):
            room.add_block([max(phrase_db - 15, floor_db), phrase_db - 5, phrase_db], -8, "speech")
        add_noise(room, 2 / BLOCKS_PER_MINUTE, floor_db)


def add_noise(room, minutes, level_db=FLOOR_DB):
    for _ in range(round(minutes * BLOCKS_PER_MINUTE)):
        room.add_block([level_db, level_db, level_db + 1], -9, "other")


@pytest.fixture
def room():
    """A room that has had speech, and noise 40 dB louder."""
    room = RoomLevelTracker()
    add_speech(room, 6)
    add_noise(room, 0.15, SPEECH_DB + 40)
    add_noise(room, 1)
    return room


def test_learns_speech_level_noise_floor_and_headroom(room):
    assert room.speech_confidence == 1
    assert room.speech_dbfs == pytest.approx(SPEECH_DB, abs=2.5)
    assert room.noise_floor_db == FLOOR_DB
    assert room.headroom_db == pytest.approx(40, abs=2.5)


@pytest.mark.parametrize(
    ("levels_db", "count"),
    [([FLOOR_DB, FLOOR_DB, -5], 20), ([-5, -5, -5], 2)],
    ids=["many clicks", "two bangs"],
)
def test_brief_or_rare_peaks_are_no_headroom(levels_db, count):
    room = RoomLevelTracker()
    for _ in range(count):
        add_speech(room, 0.5)
        for _ in range(3):
            room.add_block(levels_db, -9, "other")
    assert room.headroom_db < 10


def test_headroom_decays_during_speech_only(room):
    initial_db = room.headroom_db
    add_noise(room, 120)
    assert room.headroom_db == initial_db
    add_speech(room, 120)
    assert room.headroom_db == pytest.approx(initial_db - 8, abs=2)


def test_headroom_ends_when_speech_is_levelled(room):
    add_speech(room, 2, SPEECH_DB + 35, FLOOR_DB + 20)
    assert room.headroom_db < 14


def test_loud_recent_sound_shrinks_headroom_while_it_lasts(room):
    add_noise(room, 0.35, SPEECH_DB + 30)
    assert room.current_headroom_db < 12
    add_noise(room, 0.35)
    assert room.current_headroom_db > 35


def test_attenuation_creates_no_headroom():
    room = RoomLevelTracker()
    add_speech(room, 5, -20)
    add_speech(room, 5, -50)  # the noise floor is the converter's, and stays
    assert room.headroom_db < 14


def test_fight_changes_no_level(room):
    """Three shouts in four are classified as speech."""
    expected = room.speech_dbfs, room.noise_floor_db, room.max_peak_db
    for index in range(10 * BLOCKS_PER_MINUTE):
        score = -3 if index // 10 % 4 else 5
        room.add_block([SPEECH_DB, SPEECH_DB + 15, SPEECH_DB + 22], score, "speech")
    assert (room.speech_dbfs, room.noise_floor_db, room.max_peak_db) == expected


def test_speech_level_expires_after_a_party(room):
    add_speech(room, 60, SPEECH_DB + 15)
    add_noise(room, 10.5)
    assert room.speech_confidence == 0


@pytest.mark.parametrize("gain_db", [-25, 25])
def test_follows_a_new_gain(room, gain_db):
    add_speech(room, 5, SPEECH_DB + gain_db, FLOOR_DB + gain_db)
    assert room.speech_dbfs == pytest.approx(SPEECH_DB + gain_db, abs=2.5)


def test_gain_drop_clears_calibration_within_15_s(room):
    add_noise(room, 0.25, FLOOR_DB - 15)
    assert (room.speech_confidence, room.headroom_db) == (0, 0)


def test_digital_silence_ages_recent_levels_and_keeps_headroom(room):
    add_speech(room, 1)
    add_noise(room, 0.6, SILENCE_DB)
    assert room.max_peak_db < SILENCE_DB + 2
    assert room.headroom_db > 35


def test_store_writes_once_an_hour(room, tmp_path):
    now_s, path, contents = [0.0], tmp_path / "room.json", []
    store = RoomLevelStore(path, "mic", lambda: now_s[0])
    for minute in range(121):
        now_s[0] = 60.0 * minute
        add_speech(room, 1, seed=minute)
        store.save(room)
        contents.append(path.read_text())
    assert [n for n in range(1, 121) if contents[n] != contents[n - 1]] == [60, 120]
    restored, other = RoomLevelTracker(), RoomLevelTracker()
    RoomLevelStore(path, "mic").restore(restored)
    RoomLevelStore(path, "another mic").restore(other)
    assert (restored.calibration, other.calibration) == (room.calibration, RoomCalibration())


def test_store_migrates_format_1(tmp_path):
    path, room = tmp_path / "room.json", RoomLevelTracker()
    path.write_text(
        '{"format": 1, "source": "mic", "talk_db": -41.5, "talk_windows": 200, "usual_db": -42.0,'
        ' "floor_db": -71.25, "dip_db": 0.4}'
    )
    RoomLevelStore(path, "mic").restore(room)
    assert room.calibration == RoomCalibration(-41.5, 200, -71.25)


@pytest.mark.parametrize(
    "change",
    [
        {"format": 3},
        {"speech_db": None},
        {"speech_db": float("nan")},
        {"speech_window_count": -1},
        {"peaks": [[1]]},
    ],
)
def test_store_ignores_unusable_file(room, tmp_path, change):
    path, restored = tmp_path / "room.json", RoomLevelTracker()
    RoomLevelStore(path, "mic").save(room)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    RoomLevelStore(path, "mic").restore(restored)
    assert restored.calibration == RoomCalibration()
