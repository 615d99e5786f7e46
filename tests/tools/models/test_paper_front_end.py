import numpy as np
import pytest
from scipy import signal

from rigs import paper_oracle as oracle
from shoutwatch.audio import synthesis
from shoutwatch.audio.files import read_audio
from shoutwatch.detection.runtime import GraphRunner
from shoutwatch.errors import UsageError
from shoutwatch_tools.graph.builder import Graph
from shoutwatch_tools.graph.to_onnx import to_onnx
from shoutwatch_tools.graph.to_tflite import to_tflite
from shoutwatch_tools.models.paper.front_end import PaperFrontEnd, compute_all_cepstra
from shoutwatch_tools.models.paper.spectra import ESTIMATORS

CALL_SAMPLES = 1600
SPEECH = (
    synthesis.synthesize_speech()[: 4 * CALL_SAMPLES]
    + synthesis.synthesize_room_noise(1)[: 4 * CALL_SAMPLES]
)
SOUNDS = {
    "speech": SPEECH,
    "low-level": SPEECH * 1e-3,
    "silence": np.zeros_like(SPEECH),
    "clipped": np.clip(50 * SPEECH, -1, 1),
}
SINGULAR_SOUNDS = {
    "constant": np.full_like(SPEECH, 0.5),
    "tone": np.sin(np.arange(len(SPEECH)) * 0.17).astype("f4"),
}


@pytest.fixture(
    scope="module", params=[PaperFrontEnd(name, 39) for name in ESTIMATORS], ids=ESTIMATORS
)
def exported(request, tmp_path_factory):
    return request.param, build_runners(request.param, tmp_path_factory.mktemp("graphs"))


def build_runners(front_end, directory):
    """Build functions from audio to (features, log energy) for numpy, LiteRT and onnxruntime."""
    graph = Graph()
    audio = graph.with_history(
        "audio", graph.input("audio", (CALL_SAMPLES,)), front_end.history_samples
    )
    features, log_energy = front_end.describe(audio)
    graph.output("features", features)
    graph.output("log_energy", log_energy)

    def build_runner(path, write):
        path.write_bytes(write(graph))
        runner = GraphRunner(path)

        def run(audio):
            runner.reset()
            outputs = runner.run(audio.reshape(-1, CALL_SAMPLES))
            return outputs["features"], outputs["log_energy"]

        return run

    return {
        "numpy": front_end.compute_features,
        "tflite": build_runner(directory / "front.tflite", to_tflite),
        "onnx": build_runner(directory / "front.onnx", to_onnx),
    }


def assert_matches_oracle(exported, audio, tolerance):
    front_end, runners = exported
    features, log_energy = oracle.compute_mfccs(audio, front_end.spectrum, front_end.mfccs)
    for name, run in runners.items():
        actual_features, actual_energy = run(audio)
        np.testing.assert_allclose(actual_features, features, atol=tolerance, err_msg=name)
        np.testing.assert_allclose(actual_energy, log_energy, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("sound", SOUNDS)
def test_runtimes_match_oracle(exported, sound):
    assert_matches_oracle(exported, SOUNDS[sound], 0.005)


@pytest.mark.parametrize("sound", SINGULAR_SOUNDS)
def test_singular_input_matches_oracle(exported, sound):
    assert_matches_oracle(exported, SINGULAR_SOUNDS[sound], 0.15)


@pytest.mark.parametrize("gain", [1, 300])
def test_runtimes_match_oracle_on_real_speech(exported, corpus, gain):
    speech = read_audio(corpus / "paper/voices/03-01-01-01-01-01-01.flac")[: 10 * CALL_SAMPLES]
    assert_matches_oracle(exported, np.clip(gain * speech, -1, 1), 0.03)


def test_deltas_match_oracle_with_aligned_energy(tmp_path):
    front_end = PaperFrontEnd("lp-ex", 12, deltas=True)
    static, log_energy = oracle.compute_mfccs(SPEECH, "lp-ex", 12)
    delay_frames = front_end.lookahead_samples // 160

    for run in build_runners(front_end, tmp_path).values():
        actual_features, actual_energy = run(SPEECH)
        expected = oracle.append_deltas(static)[delay_frames:-delay_frames]
        np.testing.assert_allclose(actual_features[2 * delay_frames :], expected, atol=0.005)
        np.testing.assert_allclose(
            actual_energy[delay_frames:], log_energy[:-delay_frames], atol=1e-4
        )


def test_batched_features_match_oracle():
    audio = synthesis.synthesize_room_noise(3.001)
    expected, _ = oracle.compute_mfccs(np.pad(audio, (0, -len(audio) % 160)), "fft", 8)

    np.testing.assert_allclose(
        PaperFrontEnd("fft", 8).compute_features(audio)[0], expected, atol=1e-3
    )


def test_all_cepstra_match_front_end_features():
    cepstra, _ = compute_all_cepstra(SPEECH, list(ESTIMATORS))

    for name, coefficients in zip(ESTIMATORS, cepstra, strict=True):
        np.testing.assert_allclose(
            coefficients[:, :12], PaperFrontEnd(name, 12).compute_features(SPEECH)[0], atol=1e-4
        )


@pytest.mark.parametrize("envelope", ["lp", "wlp"])
def test_excitation_encodes_pitch(envelope):
    def compute_vowel_features(period, spectrum):
        pulses = (np.arange(8000) % period == 0).astype(float)
        audio = signal.lfilter([1], [1, -1.6, 0.9], pulses).astype("f4")
        return PaperFrontEnd(spectrum).compute_features(audio)[0][5:].mean(axis=0)

    def measure_pitch_distance(spectrum):
        return np.linalg.norm(
            compute_vowel_features(45, spectrum) - compute_vowel_features(130, spectrum)
        )

    assert measure_pitch_distance(f"{envelope}-ex") > 5 * measure_pitch_distance(envelope)


@pytest.mark.parametrize("settings", [{"mfccs": 0}, {"mfccs": 40}, {"spectrum": "plp"}])
def test_rejects_invalid_settings(settings):
    with pytest.raises(UsageError):
        PaperFrontEnd(**settings)
