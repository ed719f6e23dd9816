"""The shared assertions detect the errors that they are meant to detect."""

import numpy as np
import pytest

from tests.support.assertions import (
    assert_allclose,
    assert_array_equal,
    assert_bitwise_equal,
    assert_close,
    compute_max_abs,
)
from tests.support.problems import assert_matches_reference, create_random_layer, make_problem

WITH_NAN = np.array([1, np.nan])
ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    "assertion",
    [
        lambda a, b: assert_array_equal(a, b),
        lambda a, b: assert_allclose(a, b),
        lambda a, b: assert_bitwise_equal({"y": a}, {"y": b}),
        lambda a, b: assert_close({"y": a}, {"y": b}, 1e-5),
    ],
    ids=["assert_array_equal", "assert_allclose", "assert_bitwise_equal", "assert_close"],
)
def test_assertions_reject_nan_and_infinity(assertion):
    assertion(ONES, ONES)
    for pair in (WITH_NAN, WITH_NAN), (WITH_NAN, ONES), (ONES, WITH_NAN), (ONES, np.inf * ONES):
        with pytest.raises(AssertionError):
            assertion(*pair)


def test_assertions_accept_nan_on_request():
    assert_bitwise_equal({"y": WITH_NAN}, {"y": WITH_NAN}, allow_nan=True)
    assert_allclose(WITH_NAN, WITH_NAN, equal_nan=True)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.nextafter(ONES, 2 * ONES), ONES),
        (0 * ONES, -0.0 * ONES),
        (ONES.view("i4"), ONES),
        (ONES[0], ONES),
    ],
    ids=["one ulp", "the sign of zero", "dtype", "shape"],
)
def test_bitwise_comparison_detects_any_difference(actual, expected):
    with pytest.raises(AssertionError):
        assert_bitwise_equal({"y": actual}, {"y": expected})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gradient_scale", [1, 1e-6])
@pytest.mark.parametrize("error_in_epsilons", [100, np.nan])
def test_reference_comparison_detects_small_error_in_one_element(
    dtype, gradient_scale, error_in_epsilons
):
    problem = make_problem(create_random_layer("LSTM", 13, 20, dtype=dtype), 4, 5)
    problem.dy = gradient_scale * problem.dy
    problem.dstate = None
    results = problem.train()
    assert_matches_reference(problem, results)
    for name, array in results.items():
        corrupted = array.copy()
        corrupted.flat[-1] += error_in_epsilons * np.finfo(dtype).eps * compute_max_abs(array)
        with pytest.raises(AssertionError, match=f"{name} has error"):
            assert_matches_reference(problem, results | {name: corrupted})
