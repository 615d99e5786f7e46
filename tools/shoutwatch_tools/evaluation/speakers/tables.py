"""Markdown tables of speaker verification and identification rates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from shoutwatch.detection.bundle import TARGETS
from shoutwatch_tools.evaluation.speakers.episodes import Scenario
from shoutwatch_tools.evaluation.speakers.rates import (
    estimate_equal_error_rate,
    estimate_identification_rates,
)
from shoutwatch_tools.evaluation.speakers.scoring import CONDITIONS, ScoredRound
from shoutwatch_tools.evaluation.speakers.trials import MULTI_STYLE
from shoutwatch_tools.evaluation.text_tables import format_markdown_table

HOUSEHOLD_SIZE = 5
_KIND_ORDER = ("speech", MULTI_STYLE, *TARGETS)


@dataclass(frozen=True)
class TrialCase:
    enrollment_kind: str
    test_kind: str
    source: str

    def format_kinds(self) -> str:
        return f"{self.enrollment_kind} -> {self.test_kind}"


def format_error_table(systems: Mapping[str, Sequence[ScoredRound]]) -> str:
    """Format equal error rates, with a row for each case and a column for each of `systems`."""
    cases_by_system = [_group_by_case(results) for results in systems.values()]
    rows = []
    for case, results in cases_by_system[0].items():
        speakers = {name for result in results for name in result.round.enrollments}
        rates = [str(estimate_equal_error_rate(cases[case])) for cases in cases_by_system]
        rows.append([case.format_kinds(), f"{len(speakers)} {case.source}", *rates])
    return format_markdown_table(["enrol -> test", "voices", *systems], rows)


def format_identification_table(
    results: Sequence[ScoredRound],
    thresholds: Sequence[Mapping[str, list[float]]],
    speaker_count: int = HOUSEHOLD_SIZE,
    threshold_offset: float = 0.0,
) -> str:
    """Format the naming rates of shouts and screams, for each case, condition and scenario.

    The other parameters are those of `estimate_identification_rates`. A case is omitted unless one
    of its rounds has more than `speaker_count` speakers, so that there are strangers.
    """
    rows = []
    for case, case_results in _group_by_case(results).items():
        max_speaker_count = max(len(result.round.enrollments) for result in case_results)
        if case.test_kind == "speech" or max_speaker_count <= speaker_count:
            continue
        for condition, scenario in product(CONDITIONS, Scenario):
            condition_results = [result for result in case_results if result.condition == condition]
            rates = estimate_identification_rates(
                condition_results, thresholds, speaker_count, scenario, threshold_offset
            )
            voices = f"{rates.speaker_count} {case.source}"
            cells = map(str, (rates.correct, rates.confusion, rates.false_accept))
            rows.append([case.format_kinds(), voices, condition, scenario.value, *cells])
    header = ["enrol -> test", "voices", "condition", "episode"]
    return format_markdown_table([*header, "right name", "wrong name", "strangers named"], rows)


def _group_by_case(results: Sequence[ScoredRound]) -> dict[TrialCase, list[ScoredRound]]:
    cases = defaultdict(list)
    for result in results:
        case = TrialCase(result.round.enrollment_kind, result.round.test_kind, result.round.source)
        cases[case].append(result)
    get_rank = _KIND_ORDER.index
    order = sorted(
        cases,
        key=lambda case: (get_rank(case.enrollment_kind), get_rank(case.test_kind), case.source),
    )
    return {case: cases[case] for case in order}
