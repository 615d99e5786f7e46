"""Scores simulated homes with a network, and stores each block's outputs.

Mixing and scoring take many minutes. With these outputs, fitting loudness again takes seconds.
"""

import hashlib
import io
import json
import logging
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.audio import RATE_HZ
from shoutwatch.audio.synthesis import synthesize_room_noise
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.loudness import BlockSummary, LoudnessResult
from shoutwatch.errors import ShoutwatchError, check_format
from shoutwatch_tools.augment.effects import Rng
from shoutwatch_tools.augment.homes import FALLBACK_KIND, SPL_AT_1M, HomeMixer, Segment, TargetEvent
from shoutwatch_tools.augment.signal_chains import SignalChain
from shoutwatch_tools.corpus.clip import ALERT_LABELS, Clip
from shoutwatch_tools.corpus.split import assign_group_folds
from shoutwatch_tools.graph.expand import pack_states
from shoutwatch_tools.graph.to_tflite import to_tflite
from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.training.learned.dataset import TrainingSound, build_training_sounds
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.parallel import run_jobs

log = logging.getLogger(__name__)

FORMAT = 1
FOLD_COUNT = 3
MIN_CLIPS_PER_FOLD = 10  # of raised voices, of speech and of other sounds
MAX_REPEATS = 50  # of each second of held-out audio
QUANTIZATION_STEP = 1 / 16  # of stored margins and log energies
BLOCK_FIELDS = ("margins", "label_differences", "log_energy")


@dataclass(frozen=True, eq=False)
class ScoredHome:
    """What the loudness stage is given in one home, and what was really there."""

    margins: np.ndarray  # [blocks, non-alerting classes]
    label_differences: np.ndarray  # [blocks]
    log_energy: np.ndarray  # [blocks, frames]
    first_time_s: float  # of the first block
    target_events: list[TargetEvent]
    pet_events: list[TargetEvent]
    segments: list[Segment]
    chain: SignalChain
    fold: int  # homes of different folds share no recording


def score_homes(
    model: LearnedModel,
    clips: Sequence[Clip],
    audio: Sequence[np.ndarray],
    impulse_responses: np.ndarray,
    recipe: TrainingRecipe,
) -> list[ScoredHome]:
    """Mix homes from the held-out `clips` and their `audio`, and score them with `model`.

    The list is empty if the clips are too few. The same recipe gives every model the same homes.
    """
    rng, fold_indices = np.random.default_rng(recipe.seed), assign_group_folds(clips, FOLD_COUNT)
    folds = []
    for fold in range(FOLD_COUNT):
        indices = [index for index, own_fold in enumerate(fold_indices) if own_fold == fold]
        labels = [clips[index].label for index in indices]
        counts = sum(map(labels.count, ALERT_LABELS)), labels.count("speech"), labels.count("other")
        if min(counts) < MIN_CLIPS_PER_FOLD:
            return []
        fold_clips, fold_audio = [clips[i] for i in indices], [audio[i] for i in indices]
        folds.append(build_training_sounds(fold_clips, fold_audio, recipe, rng))
    with tempfile.TemporaryDirectory() as directory:
        graph_path = Path(directory) / "detector.tflite"
        graph_path.write_bytes(to_tflite(pack_states(model.describe())))
        bundle = model.to_bundle({"tflite": graph_path})

        def score_home(index: int, home_rng: Rng) -> ScoredHome:
            fold, chain = index % FOLD_COUNT, SignalChain.sample(home_rng)
            mixer = create_home_mixer(folds[fold], impulse_responses, home_rng)
            home = mixer.mix(recipe.home_duration_s)
            blocks, first_time_s = _record_blocks(
                Detector(bundle), chain.apply(home.audio, home_rng)
            )
            margins, differences, log_energy, _ = (np.float32(x) for x in zip(*blocks, strict=True))
            truth = home.target_events, home.pet_events, home.segments
            return ScoredHome(margins, differences, log_energy, first_time_s, *truth, chain, fold)

        max_duration_s = MAX_REPEATS * sum(map(len, audio)) / RATE_HZ
        count = max(int(max_duration_s / recipe.home_duration_s), 2 * FOLD_COUNT)
        return run_jobs(score_home, min(count, recipe.max_home_count), rng, "homes")


def create_home_mixer(
    sounds: Sequence[TrainingSound], impulse_responses: np.ndarray, rng: Rng
) -> HomeMixer:
    """Return a mixer of `sounds`. It uses weakly labelled ones only if the others are too few."""
    reliable_count = sum(sound.is_target and not sound.has_weak_label for sound in sounds)
    audio_by_kind = defaultdict(list)
    for sound in sounds:
        kind = sound.kind if sound.label == "other" else sound.label
        if kind != "tonal" and not (sound.has_weak_label and reliable_count >= MIN_CLIPS_PER_FOLD):
            audio_by_kind[kind if kind in SPL_AT_1M else FALLBACK_KIND].append(sound.audio)
    noises = [s.audio for s in sounds if s.background_weight and s.kind in ("ambience", "machine")]
    noises += [synthesize_room_noise(30)] * (len(noises) // 3 + 1)
    return HomeMixer(audio_by_kind, noises, impulse_responses, rng)


def write_homes(path: Path, homes: Sequence[ScoredHome], model: LearnedModel) -> None:
    """Store `homes`, as `model` scored them, in the .npz file `path`."""
    arrays, records = {}, []
    for index, home in enumerate(homes):
        record = asdict(home)
        for name in BLOCK_FIELDS:
            arrays[f"{index}.{name}"] = np.rint(record.pop(name) / QUANTIZATION_STEP).astype("i2")
        records.append(record)
    header = {"format": FORMAT, "model": _compute_model_hash(model), "homes": records}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, header=json.dumps(header).encode(), **arrays)
    write_file_atomically(path, buffer.getvalue(), 0o644)


def read_homes(path: Path, model: LearnedModel) -> list[ScoredHome]:
    """Return the homes that `write_homes` stored in `path` for the same network and GMMs."""
    try:
        with np.load(path) as arrays:
            header = json.loads(arrays["header"].item())
            check_format(path, header["format"], FORMAT)
            if header["model"] != _compute_model_hash(model):
                raise ValueError(f"they were not scored by {model.name}")
            return [
                _parse_home(record, {name: arrays[f"{index}.{name}"] for name in BLOCK_FIELDS})
                for index, record in enumerate(header["homes"])
            ]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ShoutwatchError(f"{path}: unusable homes ({error}); name another file") from error


def _parse_home(record: Mapping[str, Any], quantized: Mapping[str, np.ndarray]) -> ScoredHome:
    return ScoredHome(
        **{name: array * np.float32(QUANTIZATION_STEP) for name, array in quantized.items()},
        first_time_s=record["first_time_s"],
        target_events=[TargetEvent(*event) for event in record["target_events"]],
        pet_events=[TargetEvent(*event) for event in record["pet_events"]],
        segments=[Segment(*segment) for segment in record["segments"]],
        chain=SignalChain(**record["chain"]),
        fold=record["fold"],
    )


class _BlockRecorder:
    """Takes the place of the detector's loudness stage."""

    room = None

    def __init__(self) -> None:
        self.blocks: list[BlockSummary] = []

    def process_block(self, block: BlockSummary) -> LoudnessResult:
        self.blocks.append(block)
        return LoudnessResult(0.0, None, None)


def _record_blocks(detector: Detector, audio: np.ndarray) -> tuple[list[BlockSummary], float]:
    """Return the complete blocks of `audio`, and the time of the first."""
    recorder, framing = _BlockRecorder(), detector.bundle.framing
    detector.loudness = recorder  # type: ignore[assignment]
    for chunk in np.array_split(audio, len(audio) // (30 * RATE_HZ) + 1):
        detector.feed(chunk)
    first_index = [block.is_complete for block in recorder.blocks].index(True)
    return recorder.blocks[first_index:], (first_index + 1) * framing.call_samples / RATE_HZ


def _compute_model_hash(model: LearnedModel) -> str:
    means = (gmm.means for gmm in model.mixtures.values())
    arrays = [model.front_end.arrays["bottleneck.weights"], *means]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
