"""The Review page, which plays collected clips and labels them."""

import io
import threading
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from flask import Blueprint, Response, abort, render_template, request, send_file
from numpy.lib.stride_tricks import sliding_window_view

from shoutwatch.detection.bundle import ALERT_LABEL_DESCRIPTIONS
from shoutwatch.errors import ShoutwatchError
from shoutwatch.sensor.clips import UNSORTED
from shoutwatch_tools.dashboard.history import AlertHistory
from shoutwatch_tools.dashboard.server import SlowRequestQueue
from shoutwatch_tools.deployment.collection import CHECK_SPLIT, ClipCollection, CollectedClip

# In the order of their number keys.
_LABEL_DESCRIPTIONS = {
    "other": "any other sound",
    "speech": "a voice that is not raised",
    **ALERT_LABEL_DESCRIPTIONS,
}
_PAGE_SIZE = 20
_WINDOW_SAMPLES = 512
_MIN_HOP_SAMPLES = 64
_MAX_COLUMNS = 1_200  # approximate maximum width of a spectrogram
_DYNAMIC_RANGE_DB = 70
# From dark to light, so that it reads without colour.
_PALETTE_RGB = [(10, 12, 28), (52, 30, 105), (150, 45, 115), (235, 105, 60), (255, 240, 170)]


def create_review_blueprint(
    collection: ClipCollection, history: AlertHistory, slow_queue: SlowRequestQueue
) -> Blueprint:
    """Return the routes that play and label the clips in `collection`."""
    blueprint = Blueprint("review", __name__)
    label_lock = threading.Lock()

    def find_clip(name: str) -> CollectedClip:
        try:
            return collection.find_clip(name)
        except ShoutwatchError:
            abort(404, f"There is no clip {name!r:.100}.")

    def render_clip(template: str, requested_name: str | None) -> str:
        """Render the clip `requested_name`, or else the unlabelled one at the index `skip`."""
        unlabelled_clips = collection.list_unsorted()
        clip_index = request.values.get("skip", 0, int) % max(len(unlabelled_clips), 1)
        clip = unlabelled_clips[clip_index] if unlabelled_clips else None
        if requested_name:
            clip = find_clip(requested_name)
            if clip in unlabelled_clips:
                clip_index = unlabelled_clips.index(clip)
        counts = collection.count_clips()
        labelled_clips = _list_labelled_clips(collection, +counts)
        offset = max(request.args.get("offset", 0, int), 0)
        return render_template(
            template,
            LABELS=_LABEL_DESCRIPTIONS,
            clip=clip,
            clip_index=clip_index,
            episode=clip and history.find_episode(clip.alert_id),
            counts=counts,
            has_check_clips=any(name.startswith(CHECK_SPLIT) for name in +counts),
            labelled_clips=labelled_clips[offset : offset + _PAGE_SIZE],
            next_offset=offset + _PAGE_SIZE if offset + _PAGE_SIZE < len(labelled_clips) else None,
            directory=collection.directory.resolve(),
        )

    @blueprint.get("/review")
    def show_clip() -> str:
        return render_clip("review.html", request.args.get("clip"))

    @blueprint.post("/review")
    def label_clip() -> str:
        """Set `label` on `clip` if it still has `previous_label`. Return the next clip to show."""
        name = request.form.get("clip")
        label = request.form.get("label")
        if label:
            with label_lock:
                clip = find_clip(name or "")
                current_label = clip.path.parent.name
                if current_label != request.form.get("previous_label", UNSORTED):
                    abort(409, f"Someone else has just changed this clip to “{current_label}”.")
                collection.set_label(clip.name, label)
        shows_same_clip = not label or "undo" in request.form
        return render_clip("clip.html", name if shows_same_clip else None)

    @blueprint.get("/clips/<name>")
    def get_audio(name: str) -> Response:
        response = send_file(find_clip(name).path.absolute(), "audio/wav")
        response.headers["Cache-Control"] = "no-store"
        return response

    @blueprint.get("/clips/<name>/spectrogram.png")
    def get_spectrogram(name: str) -> Response:
        with slow_queue.acquire_slot():
            return Response(render_spectrogram_png(find_clip(name).path), mimetype="image/png")

    return blueprint


def _list_labelled_clips(
    collection: ClipCollection, subdirectories: Iterable[str]
) -> list[CollectedClip]:
    """Return the labelled and discarded clips in `subdirectories`, the latest recording first."""
    clips = [
        clip
        for subdirectory in subdirectories
        if subdirectory != UNSORTED
        for clip in collection.list_clips(subdirectory)
    ]
    return sorted(clips, key=lambda clip: (clip.time, clip.name), reverse=True)


def render_spectrogram_png(path: Path) -> bytes:
    """Return a PNG of the clip at `path`: time across, 0 to 8 kHz upwards, loudest in light."""
    # Only this page needs the decoder and the image library, which take 20 MB.
    from PIL import Image

    from shoutwatch.audio.files import read_blocks

    hop_samples = max(_MIN_HOP_SAMPLES, path.stat().st_size // 2 // _MAX_COLUMNS)
    window = np.hanning(_WINDOW_SAMPLES).astype(np.float32)
    samples = np.zeros(_WINDOW_SAMPLES, np.float32)
    offset = _WINDOW_SAMPLES // 2
    columns = []
    for block in read_blocks(path):
        samples = np.concatenate([samples, block])
        frames = sliding_window_view(samples, _WINDOW_SAMPLES)[offset::hop_samples]
        columns.append(np.abs(np.fft.rfft(frames * window)))
        offset += hop_samples * len(frames) - len(block)
        samples = samples[-_WINDOW_SAMPLES:]
    # An empty clip needs at least one column.
    columns.append(np.zeros((1, _WINDOW_SAMPLES // 2 + 1), np.float32))
    level_db = 20 * np.log10(np.concatenate(columns) + 1e-6)
    intensities = (level_db - level_db.max(initial=-40)) / _DYNAMIC_RANGE_DB + 1
    image = Image.fromarray((255 * intensities.clip(0, 1)).astype(np.uint8).T[::-1].copy())
    stops = np.linspace(0, 255, len(_PALETTE_RGB))
    palette = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(_PALETTE_RGB)]
    image.putpalette(np.stack(palette, axis=1).astype(np.uint8).tobytes())
    image.save(png := io.BytesIO(), "png", compress_level=1)
    return png.getvalue()
