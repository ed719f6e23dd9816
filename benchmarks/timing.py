"""Paired timing: single calls in the order A, B, B, A, and the median of the ratios.

The speed of a shared host changes within seconds. Adjacent calls see nearly the same speed, and
the symmetric order cancels a linear drift.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

type Results = dict[str, NDArray[np.float32]]
type SettingsFactory = Callable[[], AbstractContextManager[object]]

# Shorter calls are timed in groups, which have the same call count for all timers.
MIN_SAMPLE_SECONDS = 0.0005
# After a switch between timers, untimed calls wake the thread pool and refill the caches.
WARMUP_SECONDS = 0.003
# Those costs are negligible in longer calls, so they get no warm-up.
LONG_CALL_SECONDS = 0.05
# Linux may account the CPU time of other threads only every 10 ms.
IDLE_POLL_SECONDS = 0.012
IDLE_TIMEOUT_SECONDS = 0.5  # With OMP_WAIT_POLICY=active, threads never stop spinning.
MAX_IDLE_CPU_FRACTION = 0.1
SELECTION_SECONDS_PER_RUNNER = 0.08


class Budget(NamedTuple):
    """Timing continues until both minimums are reached."""

    min_round_count: int
    min_seconds: float


class Timings(NamedTuple):
    """Each list has one element per timer."""

    seconds: list[float]  # Median time per call
    ratios: list[float]  # Median of the paired ratios of this timer's time to the first timer's


class Timer(Protocol):
    def time_samples(self, call_count: int, warmup_seconds: float) -> tuple[float, float]:
        """Returns the seconds per call of two consecutive groups of `call_count` calls.

        On return, no thread of this timer is spinning.
        """


@dataclass(frozen=True)
class Runner:
    """A timer for one implementation in this process, with its model already loaded."""

    call: Callable[[], object]  # The only code that is timed
    compute_results: Callable[[], Results] = dict  # Runs `call` once, and converts its output
    thread_count: int | None = None  # The upper bound, or None if it is unknown
    # Applies process-wide settings, such as a thread count, that must not affect other runners.
    apply_settings: SettingsFactory = nullcontext

    def collect_results(self) -> Results:
        with self.apply_settings():
            return self.compute_results()

    def time_samples(self, call_count: int, warmup_seconds: float) -> tuple[float, float]:
        with self.apply_settings():
            deadline = time.perf_counter() + warmup_seconds
            while time.perf_counter() < deadline:
                self.call()
            first_seconds = _time_calls(self.call, call_count)
            second_seconds = _time_calls(self.call, call_count)
        if self.thread_count != 1:
            wait_until_idle()
        return first_seconds, second_seconds


def _time_calls(call: Callable[[], object], call_count: int) -> float:
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    return (time.perf_counter() - start) / call_count


def wait_until_idle() -> None:
    """Blocks until the thread pools of this process stop spinning, or until the timeout."""
    deadline = time.perf_counter() + IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        cpu_start = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - cpu_start < MAX_IDLE_CPU_FRACTION * IDLE_POLL_SECONDS:
            return


def time_paired(timers: Sequence[Timer], budget: Budget) -> Timings:
    """Times each timer against the first one, which is the reference.

    For the timers A, B and C, the samples have the order AA BB AA CC AA BB AA and so on. Each pair
    of B or C is divided by the two samples of A that enclose it.
    """
    reference, *others = timers
    wait_until_idle()
    preceding = reference.time_samples(1, WARMUP_SECONDS)
    call_count = math.ceil(MIN_SAMPLE_SECONDS / min(preceding))
    warmup_seconds = 0 if min(preceding) > LONG_CALL_SECONDS else WARMUP_SECONDS
    if call_count > 1:
        preceding = reference.time_samples(call_count, warmup_seconds)

    samples: list[list[float]] = [[] for _ in timers]
    ratios: list[list[float]] = [[1.0], *([] for _ in others)]
    deadline = time.perf_counter() + budget.min_seconds
    round_count = 0
    while round_count < budget.min_round_count or time.perf_counter() < deadline:
        if not others:
            samples[0] += reference.time_samples(call_count, warmup_seconds)
        for index, timer in enumerate(others, 1):
            enclosed = timer.time_samples(call_count, warmup_seconds)
            following = reference.time_samples(call_count, warmup_seconds)
            enclosing = (preceding[1], following[0])
            samples[0] += enclosing
            samples[index] += enclosed
            ratios[index].append(sum(enclosed) / sum(enclosing))
            preceding = following
        round_count += 1
    return Timings(list(map(median, samples)), list(map(median, ratios)))


def select_fastest(runners: Sequence[Runner]) -> Runner:
    if len(runners) == 1:
        return runners[0]
    ratios = time_paired(runners, Budget(1, SELECTION_SECONDS_PER_RUNNER * len(runners))).ratios
    return runners[ratios.index(min(ratios))]
