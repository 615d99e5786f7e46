"""Decides whether a model is clearly worse than its base model on the same sounds.

`train --from` stores the comparison in the manifest as `trained_on.base_comparison`, so a sensor
can check it without the sounds:

    {"format": 1, "base": "default",
     "false_alerts": {"trials": 900, "base": 16, "model": 48},
     "misses": {"trials": 400, "base": 90, "model": 85}}
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shoutwatch.detection.bundle import Bundle
from shoutwatch.errors import ShoutwatchError, check_format

FORMAT = 1
MAX_ERROR_RATIO = 1.25  # a smaller increase may be the price of a gain on the user's own sounds
_DESCRIPTION_BY_MEASURE = {"false_alerts": "false alerts", "misses": "missed shouts and screams"}


def is_regression(base_error_count: int, model_error_count: int) -> bool:
    """Return whether the errors grew by more than MAX_ERROR_RATIO, and by more than chance.

    Chance is two standard deviations of the difference of two Poisson counts.
    """
    increase = model_error_count - base_error_count
    is_significant = increase > 2 * math.sqrt(base_error_count + model_error_count)
    return is_significant and model_error_count > MAX_ERROR_RATIO * base_error_count


def list_regressions(trained_on: Mapping[str, Any]) -> list[str]:
    """Describe each regression in the `base_comparison` of a manifest's `trained_on`, if any."""
    comparison = trained_on.get("base_comparison")
    if comparison is None:
        return []
    check_format("trained_on.base_comparison", comparison["format"], FORMAT)
    regressions = []
    for measure, description in _DESCRIPTION_BY_MEASURE.items():
        counts = comparison.get(measure)
        if counts and is_regression(counts["base"], counts["model"]):
            regressions.append(
                f"it has {counts['model']} {description} in {counts['trials']} trials, "
                f"where its base model {comparison['base']} has {counts['base']}"
            )
    return regressions


def list_bundle_regressions(bundle: Bundle) -> list[str]:
    """Describe each regression that `bundle` records. An unreadable record counts as one."""
    try:
        return list_regressions(bundle.manifest.get("trained_on") or {})
    except (ShoutwatchError, AttributeError, KeyError, TypeError, ValueError) as error:
        return [f"its trained_on.base_comparison is unreadable ({error})"]


def raise_if_unfit(bundle: Bundle, problems: Sequence[str]) -> None:
    """Refuse to deploy `bundle` if there are `problems`, with an error that lists them."""
    if problems:
        lines = [f"refused {bundle.version}:", *problems, "To use it anyway, add --force."]
        raise ShoutwatchError("\n  ".join(lines))
