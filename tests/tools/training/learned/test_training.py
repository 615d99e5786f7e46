"""The network, the mixer and the training loop, on synthetic sounds."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.detection.bundle import load_bundle
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Score
from shoutwatch.detection.scorer import NO_SCORE
from shoutwatch.errors import ShoutwatchError
from shoutwatch.scanning import run_detector
from shoutwatch_tools.cli import main
from shoutwatch_tools.corpus.manifest import read_manifest
from shoutwatch_tools.graph.evaluate import stream_graph
from shoutwatch_tools.models.families import load_model
from shoutwatch_tools.models.learned.front_end import LearnedFrontEnd
from shoutwatch_tools.models.learned.layout import CALL_SAMPLES, MEL_EPS, NetworkLayout
from shoutwatch_tools.models.learned.network import Network, compute_input_features
from shoutwatch_tools.training.learned.data import TrainingData
from shoutwatch_tools.training.learned.dataset import TrainingSound, list_classes
from shoutwatch_tools.training.learned.excerpts import ExcerptSampler
from shoutwatch_tools.training.learned.loop import Trainer
from shoutwatch_tools.training.learned.loss import TrainingLoss
from shoutwatch_tools.training.learned.optimizer import Muon
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.scenes import FRAME_COUNT, BatchMixer
from shoutwatch_tools.training.learned.warm_start import load_weights, restore_batch_norm

LAYOUT = NetworkLayout()
RECIPE = TrainingRecipe(step_count=7, stream_count=1, checkpoint_steps=2, epoch_steps=4)
SOUNDS = [
    TrainingSound(synthesis.synthesize_scream(), "scream", "scream", 1, 0),
    TrainingSound(synthesis.synthesize_speech(), "speech", "talk", 1, 0),
    TrainingSound(synthesis.synthesize_room_noise(4), "other", "room", 1, 1),
]


def create_sampler(sounds=SOUNDS, recipe=RECIPE):
    return ExcerptSampler(sounds, np.eye(1, 16, dtype="f"), LAYOUT, recipe)


def create_trainer(directory, recipe=RECIPE, fingerprint="same"):
    loss = TrainingLoss(SOUNDS, list_classes(SOUNDS), LAYOUT, "cpu")
    return Trainer(create_sampler(recipe=recipe), loss, directory, fingerprint)


def compute_log_mel(audio):
    return torch.tensor(np.log(create_sampler().compute_mel_power(audio) + MEL_EPS))[None]


def write_clips(directory, label, clips):
    (directory / label).mkdir(parents=True, exist_ok=True)
    for index, audio in enumerate(clips):
        soundfile.write(directory / label / f"{index}.wav", audio, RATE_HZ)


def test_streaming_graph_matches_network():
    torch.manual_seed(0)
    network, scene = Network(LAYOUT, 4, 3), synthesis.synthesize_demo_scene()[0]
    audio = np.concatenate([np.zeros(CALL_SAMPLES, "f"), scene[: 39 * CALL_SAMPLES]])
    log_mel = compute_log_mel(audio)
    with torch.no_grad():
        for _ in range(20):  # gives the batch normalization statistics to fold in
            network(log_mel)
        expected = network.eval()(log_mel)
    actual = stream_graph(
        LearnedFrontEnd(LAYOUT, network.to_arrays()).build_features_graph(), audio
    )
    assert expected.features.std() > 0.1
    np.testing.assert_allclose(actual["features"], expected.features[0], atol=2e-3)
    np.testing.assert_allclose(actual["log_energy"], expected.log_energy[0], atol=1e-3)


def test_input_features_ignore_gain_and_dc_offset():
    audio = synthesis.synthesize_demo_scene()[0][: 40 * CALL_SAMPLES]
    plain, altered = (
        compute_input_features(compute_log_mel(x), LAYOUT) for x in (audio, 0.2 * audio + 0.01)
    )
    assert (plain - altered)[:, :, 12:].abs().mean() < 0.05


def test_scene_has_its_foreground_at_the_stated_frames_and_snr():
    no_augmentation = {name: 0 for name in vars(RECIPE) if name.endswith("_probability")}
    recipe = replace(
        RECIPE, **no_augmentation, max_log_speed=0, formant_shift_bands=0, snr_range_db=(20, 20)
    )
    tone = np.sin(2 * np.pi * 1000 * np.arange(RATE_HZ) / RATE_HZ).astype("f")
    sampler = create_sampler([TrainingSound(tone, "scream", "", 1, 0), SOUNDS[2]], recipe)
    torch.manual_seed(0)
    batch = BatchMixer(sampler, 20, np.random.default_rng(0)).mix(2)
    power = batch.log_mel.exp().unflatten(1, (FRAME_COUNT, -1)).mean(2)
    tone_scenes = (batch.is_complete & (batch.sound_indices == 0)).nonzero()[:, 0]
    assert len(tone_scenes) >= 2
    for scene in tone_scenes:
        is_scene = batch.scene_indices == scene
        loud, rest = power[is_scene & batch.loud_mask], power[is_scene & ~batch.loud_mask]
        assert len(loud) * 0.08 == pytest.approx(1.1, abs=0.25)
        assert loud.mean(0).argmax() == sampler.compute_mel_power(tone).mean(0).argmax()
        snr_db = 10 * torch.log10(loud.sum(1).median() / rest.sum(1).median())
        assert snr_db == pytest.approx(20, abs=2)


@pytest.mark.parametrize("audio", [np.zeros(RATE_HZ, "f"), np.ones(1, "f")], ids=["silent", "tiny"])
def test_degenerate_sounds_mix_to_finite_spectra(audio):
    sounds = [*SOUNDS, *(TrainingSound(audio, label, "", 9, 0) for label in ("shout", "other"))]
    batch = BatchMixer(create_sampler(sounds), 60, np.random.default_rng(0)).mix(2)
    assert batch.log_mel.isfinite().all()


def test_muon_matches_torch():
    torch.manual_seed(0)
    initial, gradients = torch.randn(24, 16), torch.randn(3, 24, 16)
    ours, reference = initial.clone().requires_grad_(), initial.clone().requires_grad_()
    optimizers = (
        Muon([ours], 0.1, 0.1),
        torch.optim.Muon([reference], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in gradients:
        ours.grad, reference.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - reference).norm() < 0.03 * (reference - initial).norm()


def test_resumed_run_ends_with_the_same_weights(tmp_path):
    def train(trainer):
        return trainer.train(trainer.create_network()).to_arrays()

    def raise_after_checkpoint(*_):
        if (tmp_path / "resumed").exists():
            raise KeyboardInterrupt

    expected = train(create_trainer(tmp_path / "unbroken"))
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(raise_after_checkpoint),
        pytest.raises(KeyboardInterrupt),
    ):
        train(create_trainer(tmp_path / "resumed"))
    with pytest.raises(ShoutwatchError, match="other data or options"):
        train(create_trainer(tmp_path / "resumed", fingerprint="different"))
    np.testing.assert_equal(train(create_trainer(tmp_path / "resumed")), expected)


def test_fingerprint_depends_on_audio(tmp_path):
    def compute_fingerprint(seed):
        write_clips(tmp_path, "scream", [synthesis.synthesize_scream(seed=seed)] * 2)
        write_clips(tmp_path, "speech", [synthesis.synthesize_speech(0)] * 2)
        return TrainingData.load(read_manifest(tmp_path), [], RECIPE).compute_fingerprint(RECIPE)

    assert compute_fingerprint(0) == compute_fingerprint(0) != compute_fingerprint(1)


def test_warm_start_begins_with_the_scores_of_its_base():
    base = load_model(load_bundle("open"))
    audio = synthesis.synthesize_demo_scene()[0][: 40 * CALL_SAMPLES]
    network, log_mel = Network(LAYOUT, len(base.mixtures) + 1, 3).eval(), compute_log_mel(audio)
    load_weights(network, base, [*base.mixtures, "new"])
    restore_batch_norm(network, log_mel)
    scores = network(log_mel).scores[0].detach().numpy()
    differences = scores[:, :-1] - base.reference(audio)
    assert np.ptp(differences, axis=1).max() < 0.05
    assert (scores[:, -1] < scores[:, list(base.mixtures).index("other")]).all()


def test_warm_start_holds_out_nothing_that_the_base_was_trained_on(tmp_path):
    rows = ["path,label,source"]
    for index in range(60):
        soundfile.write(
            tmp_path / f"{index}.wav", synthesis.synthesize_speech(index)[:800], RATE_HZ
        )
        rows.append(
            f"{index}.wav,{('scream', 'other')[index % 2]},{'old' if index < 40 else 'new'}"
        )
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    clips = read_manifest(tmp_path / "clips.csv")
    base_clips = TrainingData.load(clips[:40], [], RECIPE).validation.clips
    held_out = TrainingData.load(clips, [], RECIPE, ["old"]).validation.clips
    assert [clip for clip in held_out if clip.source == "old"] == base_clips
    assert len(held_out) > len(base_clips)


def test_warm_start_keeps_the_terms_of_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr(
        TrainingRecipe, "adjust_for_device", lambda r, _: replace(r, stream_count=1)
    )
    for label in ("scream", "speech"):
        synthesize = getattr(synthesis, f"synthesize_{label}")
        write_clips(tmp_path / "data", label, [synthesize(seed=seed) for seed in range(2)])
    command = ["train", str(tmp_path / "data"), "--warm-start", "default", "--steps", "2"]
    assert main([*command, "--out", str(tmp_path / "model")]) == 0
    base, model = (load_bundle(name).manifest for name in ("default", tmp_path / "model"))
    assert model["trained_on"]["sources"].items() > base["trained_on"]["sources"].items()
    assert model["network_id"] != base["network_id"]


def test_rejects_unusable_device(tmp_path, capsys):
    assert main(["train", str(tmp_path), "--device", "cuda:99", "--out", str(tmp_path / "m")]) == 1
    assert "--device cuda:99" in capsys.readouterr().err


def test_train_learns_screams_from_open_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(
        TrainingRecipe, "adjust_for_device", lambda r, _: replace(r, stream_count=2)
    )
    rows = ["path,label,source"]
    for seed in range(6):
        for label, source, audio in (
            ("scream", "ours", synthesis.synthesize_scream(seed=seed)),
            ("speech", "ours", synthesis.synthesize_speech(seed)),
            ("shout", "theirs", synthesis.synthesize_shout(seed)),
        ):
            soundfile.write(tmp_path / f"{label}{seed}.wav", audio, RATE_HZ)
            rows.append(f"{label}{seed}.wav,{label},{source}")
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    (tmp_path / "sources.csv").write_text("source,terms\nours,open\ntheirs,non-commercial\n")
    command = ["train", str(tmp_path / "clips.csv"), "--terms", "open", "--steps", "90"]
    assert main([*command, "--out", str(tmp_path / "model")]) == 0
    assert not (tmp_path / "model.checkpoints").exists()
    bundle = load_bundle(tmp_path / "model")
    assert bundle.manifest["trained_on"]["sources"] == {"ours": "open"}

    def compute_peak(sound):
        audio = synthesis.synthesize_room_noise(4)
        audio[RATE_HZ:][: len(sound)] += sound
        scores = [s for s in run_detector(Detector(bundle), [audio]) if isinstance(s, Score)]
        assert {score.shout for score in scores} == {NO_SCORE}
        return max(score.scream for score in scores)

    scream, speech = synthesis.synthesize_scream(seed=9), synthesis.synthesize_speech(9)
    assert compute_peak(scream) > bundle.thresholds[5] > compute_peak(speech)
