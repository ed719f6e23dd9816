"""Paired timing, on timers that report simulated durations."""

import pytest

from benchmarks.timing import MIN_SAMPLE_SECONDS, Budget, time_paired

pytestmark = pytest.mark.smoke


class DriftingTimer:
    """Each sample of any timer that shares `log` adds 10% of the initial time to the next one."""

    def __init__(self, name, seconds, log):
        self.name = name
        self.seconds = seconds
        self.log = log

    def time_samples(self, call_count, warmup_seconds):
        sample_index = 2 * len(self.log)
        self.log.append((self.name, call_count))
        return tuple(self.seconds * (1 + 0.1 * (sample_index + offset)) for offset in (0, 1))


def test_ratios_cancel_linear_drift():
    log = []
    timers = [
        DriftingTimer(name, seconds, log) for name, seconds in [("A", 1), ("B", 1.03), ("C", 2)]
    ]
    assert time_paired(timers, Budget(2, 0)).ratios == pytest.approx([1, 1.03, 2])
    assert log == [(name, 1) for name in "ABACABACA"]


def test_short_calls_are_timed_in_equal_groups():
    log = []
    timers = [DriftingTimer("A", MIN_SAMPLE_SECONDS / 8, log), DriftingTimer("B", 1, log)]
    time_paired(timers, Budget(1, 0))
    assert log == [("A", 1), ("A", 8), ("B", 8), ("A", 8)]
