"""Tests wait for conditions, never for a fixed time."""

import time

WAIT_TIMEOUT_S = 40


def wait_until(condition, description="the condition", timeout_s=WAIT_TIMEOUT_S):
    """Poll `condition` and return its first true value. `description` may be a function."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up on {description() if callable(description) else description}"
        )
        time.sleep(0.02)
    return value
