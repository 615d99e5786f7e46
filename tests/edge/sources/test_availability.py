"""The fraction of time with audio, on a simulated clock."""

import pytest

from shoutwatch.sources.availability import WINDOW_S, AvailabilityMonitor


def simulate_source(get_audio_s, duration_s):
    """Return `is_intermittent` for each second, in which `get_audio_s(second)` of audio arrives."""
    monitor = AvailabilityMonitor()
    verdicts = []
    for second in range(duration_s):
        if audio_s := get_audio_s(second):
            monitor.add_audio(audio_s, second)
        verdicts.append(monitor.is_intermittent(second))
    return verdicts


@pytest.mark.parametrize(("on_s", "period_s"), [(1, 40), (1, 5), (30, 70), (8, 10), (1, 130)])
def test_repeated_outages_are_a_steady_fault(on_s, period_s):
    verdicts = simulate_source(lambda second: second % period_s < on_s, 2000)
    assert all(verdicts[170:])


def test_fault_clears_after_window():
    verdicts = simulate_source(lambda second: second > 400 or second % 40 == 0, 1000)
    assert verdicts[400] and not any(verdicts[400 + int(WINDOW_S) :])


@pytest.mark.parametrize("outage_s", [5, 90, 3600])
def test_single_outage_is_not_intermittent(outage_s):
    assert not any(simulate_source(lambda second: not 0 <= second - 100 < outage_s, 4500))


@pytest.mark.parametrize("pause_s", [4, 18])
def test_late_audio_is_not_missing(pause_s):
    def get_audio_s(second):
        return {0: pause_s + 1}.get(second % 20, second % 20 < 20 - pause_s) if second else 1

    assert not any(simulate_source(get_audio_s, 2000))
