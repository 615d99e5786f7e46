"""`train --preset paper`: one mixture for each label, and thresholds from held-out speakers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.corpus.clip import ALERT_LABELS, LABELS, Clip, iter_clip_audio
from shoutwatch_tools.corpus.split import split_by_group
from shoutwatch_tools.models import gmm
from shoutwatch_tools.models.paper.blocks import score_blocks, select_loud_frames
from shoutwatch_tools.models.paper.front_end import ENERGY_FLOOR, HOP_SAMPLES, PaperFrontEnd
from shoutwatch_tools.models.paper.model import PaperModel
from shoutwatch_tools.training.provenance import build_provenance
from shoutwatch_tools.training.thresholds import check_labels, choose_thresholds, log_held_out

FALSE_POSITIVE_RATES = (0.005, 0.01, 0.02, 0.05, 0.1)  # of held-out speech and other
BLOCKS_PER_CHUNK = 9  # 10 s; a long recording counts as many clips when thresholds are set
MIN_FRAMES = 50  # for one label; with fewer, most components hold a single frame


def train_paper(
    clips: Sequence[Clip],
    front_end: PaperFrontEnd | None = None,
    seed: int = 0,
    name: str = "paper",
) -> PaperModel:
    """Train on `clips` of shout or scream, and of speech or other. `seed` splits them."""
    front_end = front_end or PaperFrontEnd()
    training, validation = split_by_group(clips, seed=seed)
    check_labels(training, validation)
    mixtures = _fit_mixtures(training, front_end)
    target_scores, other_scores = _score_held_out(validation, front_end, mixtures)
    thresholds = choose_thresholds(target_scores, other_scores, FALSE_POSITIVE_RATES)
    log_held_out(target_scores, other_scores, thresholds)
    return PaperModel(front_end, mixtures, thresholds, name, build_provenance(clips))


def _fit_mixtures(clips: Sequence[Clip], front_end: PaperFrontEnd) -> dict[str, gmm.Gmm]:
    features_by_label = defaultdict(list)
    for label, features, log_energy in _iter_clip_features(clips, front_end, "training"):
        loud_indices = select_loud_frames(log_energy)
        # The HMM selects every frame of a silent block.
        is_audible = log_energy[loud_indices] > np.log(2 * ENERGY_FLOOR)
        features_by_label[label].append(features[loud_indices[is_audible]])
    mixtures = {}
    for label in filter(features_by_label.__contains__, LABELS):
        frames = np.concatenate(features_by_label[label])
        if len(frames) < MIN_FRAMES:
            raise ShoutwatchError(
                f"the training recordings labelled {label} are silent or too short; add more"
            )
        mixtures[label] = gmm.fit_gmm(frames)
    return mixtures


def _score_held_out(
    clips: Sequence[Clip], front_end: PaperFrontEnd, mixtures: dict[str, gmm.Gmm]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the peak score of each shout or scream, and of each 10 s of the other clips."""
    target_scores: list[float] = []
    other_scores: list[float] = []
    for label, features, log_energy in _iter_clip_features(clips, front_end, "validation"):
        scores = score_blocks(mixtures, features, log_energy)
        if label in ALERT_LABELS:
            target_scores.append(scores.max())
        else:
            other_scores.extend(
                np.maximum.reduceat(scores, range(0, len(scores), BLOCKS_PER_CHUNK))
            )
    return np.array(target_scores), np.array(other_scores)


def _iter_clip_features(
    clips: Sequence[Clip], front_end: PaperFrontEnd, stage: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for index, audio in tqdm(iter_clip_audio(clips), stage, len(clips), unit="clip", disable=None):
        padded = np.pad(audio, (0, max(HOP_SAMPLES - len(audio), front_end.lookahead_samples)))
        yield clips[index].label, *front_end.compute_features(padded)
