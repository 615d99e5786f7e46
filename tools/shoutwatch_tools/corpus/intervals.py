"""Allocates the time of a recording to intervals, in order of request."""

from bisect import bisect_right

Interval = tuple[float, float]  # start_s, end_s


def reserve_interval(reserved: list[Interval], start_s: float, end_s: float) -> list[Interval]:
    """Merge an interval into the sorted, disjoint `reserved`; return its parts that were free."""
    first_index = end_index = bisect_right(reserved, start_s, key=lambda interval: interval[1])
    free_intervals = []
    position_s = start_s
    while end_index < len(reserved) and reserved[end_index][0] < end_s:
        reserved_start_s, reserved_end_s = reserved[end_index]
        free_intervals.append((position_s, reserved_start_s))
        position_s = reserved_end_s
        end_index += 1
    free_intervals.append((position_s, end_s))
    reserved[first_index:end_index] = [(min(start_s, free_intervals[0][1]), max(end_s, position_s))]
    return [(start, end) for start, end in free_intervals if start < end]
