"""The cases and backends under pytest-benchmark, which can save runs and compare them.

The calls are not paired here, so use `python -m benchmarks` for ratios between backends.
"""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.backends import BACKENDS, FASTLSTM, Backend, create_verified_runners
from benchmarks.cases import CASES, Case, Mode, get_real_data_cases
from benchmarks.problem import Problem, make_problem
from benchmarks.timing import wait_until_idle

MODES_AND_BACKENDS = [
    pytest.param(mode, backend, id=f"{mode}-{backend.name}")
    for backend in BACKENDS
    for mode in backend.modes
    if backend.is_installed()
]
SMOKE_CASE = min(
    (case for case in CASES if case.step_count > 1), key=lambda case: case.count_flop("inference")
)
PROBLEM_CASES = [
    pytest.param(case, id=case.name, marks=[pytest.mark.smoke] if case is SMOKE_CASE else [])
    for case in [*CASES, *get_real_data_cases()]
]


@pytest.fixture(scope="module", params=PROBLEM_CASES)
def problem(request: pytest.FixtureRequest) -> Problem:
    case: Case = request.param
    return make_problem(case)


@pytest.mark.benchmark(max_time=0.2, min_rounds=3)
@pytest.mark.parametrize(("mode", "backend"), MODES_AND_BACKENDS)
def test_speed(benchmark: BenchmarkFixture, problem: Problem, mode: Mode, backend: Backend) -> None:
    backends = [FASTLSTM] if backend == FASTLSTM else [FASTLSTM, backend]
    runner = create_verified_runners(backends, problem, mode)[-1]
    benchmark.group = f"{problem.case.name}: {mode}"
    benchmark.extra_info["threads"] = runner.thread_count
    wait_until_idle()
    with runner.apply_settings():
        benchmark(runner.call)
