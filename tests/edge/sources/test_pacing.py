"""Lag and sample rate, on a simulated clock."""

import numpy as np
import pytest

from shoutwatch.sources.pacing import STANDARD_RATES_HZ, LagTracker, RateMonitor

BLOCK_S = 0.04


def make_arrival_times_s(duration_s, jitter_s=0.0, pause_s=0.0, catch_up_speed=np.inf):
    """Return when each block arrives, if the network pauses for `pause_s` in every 30 s."""
    sent_s = np.arange(0, duration_s, BLOCK_S)
    phases_s = (sent_s - 5) % 30
    delays_s = np.maximum(pause_s - phases_s * (1 - 1 / catch_up_speed), 0) * (sent_s >= 5)
    jitters_s = np.random.default_rng(0).uniform(0, jitter_s, len(sent_s))
    return np.maximum.accumulate(sent_s + delays_s + jitters_s)


def simulate_rates_hz(monitor, true_hz, arrival_times_s):
    """Return `monitor.rate_hz` after each block."""
    lag_tracker = LagTracker()
    rates_hz = []
    for now_s in arrival_times_s:
        lag_tracker.advance(BLOCK_S * true_hz / monitor.rate_hz, now_s)
        monitor.add_frames(round(BLOCK_S * true_hz), now_s, lag_tracker.get_lag_s(now_s) > 0.5)
        rates_hz.append(monitor.rate_hz)
    return rates_hz


@pytest.mark.parametrize("pause_s", [0, 4])
@pytest.mark.parametrize(
    ("declared_hz", "true_hz", "max_delay_s"),
    [(8000, 16_000, 4), (16_000, 48_000, 4), (16_000, 8000, 22), (48_000, 44_100, 22)],
)
def test_finds_true_rate(declared_hz, true_hz, max_delay_s, pause_s):
    monitor = RateMonitor(declared_hz, STANDARD_RATES_HZ)
    rates_hz = simulate_rates_hz(monitor, true_hz, make_arrival_times_s(200, 0.08, pause_s))
    assert set(rates_hz[round(max_delay_s / BLOCK_S) :]) == {true_hz}
    assert monitor.unexplained_hz is None


@pytest.mark.parametrize("catch_up_speed", [1.5, 2, 3, np.inf])
@pytest.mark.parametrize("jitter_s", [0, 0.4])
def test_backlog_and_jitter_do_not_change_rate(jitter_s, catch_up_speed):
    monitor = RateMonitor(8000, STANDARD_RATES_HZ)
    arrival_times_s = make_arrival_times_s(600, jitter_s, 8, catch_up_speed)
    assert set(simulate_rates_hz(monitor, 8000, arrival_times_s)) == {8000}
    assert monitor.unexplained_hz is None


def test_returns_to_declared_rate():
    monitor = RateMonitor(8000, STANDARD_RATES_HZ)
    simulate_rates_hz(monitor, 16_000, make_arrival_times_s(20))
    assert simulate_rates_hz(monitor, 8000, 20 + make_arrival_times_s(5))[-1] == 8000


@pytest.mark.parametrize(
    ("true_hz", "candidates_hz"),
    [(2000, STANDARD_RATES_HZ), (19_000, STANDARD_RATES_HZ), (16_000, ())],
)
def test_reports_and_clears_unexplained_rate(true_hz, candidates_hz):
    monitor = RateMonitor(8000, candidates_hz)
    simulate_rates_hz(monitor, true_hz, make_arrival_times_s(12))
    assert (monitor.rate_hz, monitor.unexplained_hz) == (8000, true_hz)
    simulate_rates_hz(monitor, 8000, 12 + make_arrival_times_s(5))
    assert monitor.unexplained_hz is None


def is_lag_ever_sustained(arrival_times_s):
    tracker = LagTracker()
    for now_s in arrival_times_s:
        tracker.advance(BLOCK_S, now_s)
        if tracker.is_sustained:
            return True
    return False


@pytest.mark.parametrize(("pause_s", "catch_up_speed"), [(4, np.inf), (19, np.inf), (8, 1.5)])
def test_lag_that_catches_up_is_tolerated(pause_s, catch_up_speed):
    assert not is_lag_ever_sustained(make_arrival_times_s(200, 0.1, pause_s, catch_up_speed))


def test_growing_or_constant_lag_is_sustained():
    times_s = make_arrival_times_s(20)
    assert is_lag_ever_sustained(1.5 * times_s)
    assert is_lag_ever_sustained(times_s + 5 * (times_s > 5))
