"""CaptureSupervisor with a scripted source and a simulated clock."""

import numpy as np
import pytest

from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.config import load_config
from shoutwatch.sources import capture
from shoutwatch.sources.faults import EndOfInput, MicrophoneFault, Overrun
from shoutwatch.sources.pcm import AudioBlock

ROOM_NOISE = synthesis.synthesize_room_noise(20).reshape(20, RATE_HZ)
STALL = MicrophoneFault("stalled", "it is sending no audio")


class Simulation:
    """Both the source and the sink. Each step takes 1 s, and is "audio" or an exception."""

    device = "simulated"
    is_persistent = True
    read_timeout_s = 10
    fault = None

    def __init__(self, steps, state_directory, monkeypatch, source=None):
        self.now_s = 0
        self.states = []  # after each step
        self.gaps_s = []
        self._steps = iter(steps)
        monkeypatch.setattr(capture, "open_source", lambda _: self)
        settings = load_config(None, {"state": state_directory, "source": source})
        readers = []  # run in this thread, so that the simulation is deterministic
        self.supervisor = capture.CaptureSupervisor(
            settings, self, readers.append, lambda: None, lambda: self.now_s
        )
        self.supervisor.supervise_reader()
        readers[0]()

    def iter_blocks(self):
        while True:
            self.states += [self.supervisor.status[0]] * bool(self.now_s)
            self.now_s += 1
            if (step := next(self._steps, EndOfInput())) != "audio":
                raise step
            samples = ROOM_NOISE[self.now_s % len(ROOM_NOISE)]
            yield AudioBlock(samples, False, samples[:, None], 1)

    def feed(self, samples):
        pass

    def handle_gap(self, lost_samples):
        self.gaps_s += [lost_samples / RATE_HZ] * bool(lost_samples)

    def close(self):
        pass


def test_one_second_in_forty_is_a_steady_fault(tmp_path, monkeypatch):
    steps = (["audio"] + [STALL] * 39) * 20 + ["audio"] * 300
    states = Simulation(steps, tmp_path, monkeypatch).states
    assert set(states[80:800]) == {"intermittent"} and states[-1] == "ok"


def test_single_outage_ends_with_ok(tmp_path, monkeypatch):
    simulation = Simulation(["audio", *[STALL] * 100, "audio"], tmp_path, monkeypatch)
    assert simulation.states == ["ok", *["stalled"] * 100, "ok"]
    assert simulation.gaps_s == [100]


@pytest.mark.parametrize(("lost_s", "gap_s"), [(None, 1), (0.5, 0.5)])
def test_overrun_advances_time_axis(tmp_path, monkeypatch, lost_s, gap_s):
    simulation = Simulation(["audio", Overrun(lost_s), "audio"], tmp_path, monkeypatch)
    assert simulation.gaps_s == [gap_s] and simulation.supervisor.overrun_count == 1
    assert set(simulation.states) == {"ok"}


@pytest.mark.parametrize(
    ("source", "lost_s", "state"),
    [(None, 1, "overloaded"), ("-", 1, "intermittent"), ("-", 0, "ok")],
)
def test_frequent_gaps_name_their_cause(tmp_path, monkeypatch, source, lost_s, state):
    steps = ["audio", Overrun(lost_s)] * 5 + ["audio"]
    assert Simulation(steps, tmp_path, monkeypatch, source).states[-1] == state


def test_summarises_levels(tmp_path, monkeypatch):
    supervisor = Simulation(["audio"] * 20, tmp_path, monkeypatch).supervisor
    levels_dbfs = 20 * np.log10(ROOM_NOISE.std(axis=1))
    assert supervisor.take_level_summary() == pytest.approx((levels_dbfs.max(), -56), abs=0.1)
