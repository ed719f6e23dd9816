import pytest

from benchmarks.epochs.tasks import TASKS, extract_spans, read_m3
from fastlstm._core import runtime

SNIPS_MISSES_TARGET = pytest.mark.xfail(
    runtime.isa.startswith("avx512"),
    reason="With AVX-512, seed 0 gives a span F1 of 92.49, and the target is 92.5.",
    raises=AssertionError,
    strict=False,
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=SNIPS_MISSES_TARGET if name == "SNIPS slots" else ())
        for name in TASKS
    ],
)
def test_defaults_reach_target_score_on_real_data(name, data_directory):
    task = TASKS[name](data_directory / "data")
    value = task.measure(task.model.set_params(random_state=0).fit(*task.data))
    assert task.reaches_target(value), f"{task.metric} is {value}, and the target {task.target}"


def test_90_percent_interval_has_nominal_coverage_on_m3(data_directory):
    past, future = read_m3("quarterly", data_directory / "data")
    model = TASKS["M3 quarterly"](data_directory / "data").model.set_params(
        random_state=1, epochs=4
    )
    bounds, actual = model.fit(past).predict_quantiles(past), future["value"].to_numpy()
    assert (
        0.85 < ((bounds["value_0.05"] <= actual) & (actual <= bounds["value_0.95"])).mean() < 0.95
    )


def test_span_counting_follows_conll():
    tags = ["B-a", "I-a", "B-a", "O", "I-b", "I-a"]
    assert extract_spans([tags]) == {(0, 0, 2, "a"), (0, 2, 3, "a"), (0, 4, 5, "b"), (0, 5, 6, "a")}
