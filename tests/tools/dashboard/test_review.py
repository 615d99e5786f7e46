import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from rigs.dashboard import make_wav_clip
from shoutwatch_tools.dashboard.review import render_spectrogram_png


def add_clips(harness):
    names = [f"2027010{day}T120000Z-scream-{day}.wav" for day in "12"]
    return [harness.collection.add_clip("hall", name, make_wav_clip()) for name in names]


def post_label(harness, clip, label, previous_label="unsorted", **fields):
    form = {"clip": clip, "label": label, "previous_label": previous_label}
    return harness.client.post("/review", data=form | fields)


def test_label_moves_clip_and_shows_next(harness):
    assert "collect --fleet" in harness.get_visible_text("/review")
    first_clip, second_clip = add_clips(harness)
    harness.send_alert(id="1")
    harness.post_form("/mark", episode=1, verdict="false")
    harness.post_form("/note", episode=1, note="the parrot")
    assert "marked false · “the parrot”" in harness.get_visible_text("/review")
    first_path = harness.collection.directory / "unsorted" / first_clip
    assert harness.client.get(f"/clips/{first_clip}").data == first_path.read_bytes()
    assert f'data-name="{second_clip}"' in post_label(harness, first_clip, "other").text
    assert (harness.collection.directory / "learn/other" / first_clip).exists()
    assert "shoutwatch-tools adapt" in post_label(harness, second_clip, "other").text
    assert (harness.collection.directory / "check/other" / second_clip).exists()
    page = post_label(harness, second_clip, "unsorted", "other", undo=1).text
    assert f'data-name="{second_clip}"' in page
    assert "label" in (response := post_label(harness, second_clip, "../..")).text
    assert response.status_code == 400


def test_stale_label_and_stale_undo_are_refused(harness):
    clip, _ = add_clips(harness)
    post_label(harness, clip, "other")
    for label, previous_label in ("shout", "unsorted"), ("unsorted", "shout"):
        response = post_label(harness, clip, label, previous_label)
        assert response.status_code == 409 and "“other”" in response.text
    assert (harness.collection.directory / "learn/other" / clip).exists()


def test_label_can_be_corrected_after_reload(harness):
    clip, _ = add_clips(harness)
    post_label(harness, clip, "other")
    (link,) = harness.get_links("/review", "/review?clip=")
    assert "Correct this label" in harness.get_visible_text(link)
    post_label(harness, clip, "scream", "other")
    assert (harness.collection.directory / "learn/scream" / clip).exists()


def test_rejects_path_traversal_and_reports_corrupt_clip(harness, tmp_path):
    name = harness.collection.add_clip("hall", "20270101T120000Z-scream-1.wav", b"not audio")
    (tmp_path / "private.wav").write_bytes(make_wav_clip())
    assert harness.client.get("/clips/..%2F..%2Fprivate.wav").status_code == 404
    assert name in harness.client.get(f"/clips/{name}/spectrogram.png").text
    assert "1 clip to label" in harness.get_visible_text("/review")


@pytest.mark.parametrize("seconds", [2, 120])
def test_spectrogram_locates_tone(tmp_path, seconds):
    time_s = np.arange(16_000 * seconds) / 16_000
    tone = 0.3 * np.sin(2 * np.pi * np.where(time_s < 0.75 * seconds, 2_000, 6_000) * time_s)
    soundfile.write(tmp_path / "tone.wav", tone, 16_000)
    pixels = np.array(Image.open(io.BytesIO(render_spectrogram_png(tmp_path / "tone.wav"))))
    peaks_hz = 8_000 * (1 - pixels.argmax(axis=0) / (len(pixels) - 1))
    assert np.mean(abs(peaks_hz - 2_000) < 50) == pytest.approx(0.75, abs=0.01)
    assert peaks_hz[-5] == pytest.approx(6_000, abs=50) and pixels.shape[1] < 1_300
