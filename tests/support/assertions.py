"""Comparisons of arrays. Unlike NumPy's, they reject NaN on both sides."""

import numpy as np


def assert_array_equal(actual, expected, *arguments, **options):
    __tracebackhide__ = True
    np.testing.assert_array_equal(actual, expected, *arguments, **options)
    assert np.array_equal(actual, actual), "actual and expected both contain NaN"


def assert_allclose(actual, expected, *arguments, equal_nan=False, **options):
    __tracebackhide__ = True
    np.testing.assert_allclose(actual, expected, *arguments, equal_nan=equal_nan, **options)


def compute_rms(array):
    return np.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1))


def compute_max_abs(array):
    return np.abs(array).max(initial=0)


def compute_max_errors(results, expected):
    """Returns the maximum absolute error by name. It is NaN if either array contains NaN."""
    assert results.keys() == expected.keys()
    for name, array in expected.items():
        assert results[name].shape == array.shape, name
    return {name: compute_max_abs(results[name] - array) for name, array in expected.items()}


def assert_close(results, expected, tolerance):
    """Asserts error <= tolerance * max(1, max(abs(expected))) for each array.

    Use it for results without a `Problem`, or from libraries with less accurate activations.
    """
    for name, error in compute_max_errors(results, expected).items():
        assert error <= tolerance * max(1, compute_max_abs(expected[name])) < np.inf, name


def compute_rounding_bound(expected, term_count, dtype):
    """Returns the error bound for sums of `term_count` terms, assuming a random walk.

    Without cancellation, the largest error measured on any ISA is a quarter of this bound.
    """
    return 4 * np.finfo(dtype).eps * np.sqrt(term_count) * compute_max_abs(expected)


def assert_bitwise_equal(results, expected, allow_nan=False):
    assert results.keys() == expected.keys()
    for name in expected:
        actual = np.asarray(results[name])
        array = np.asarray(expected[name])
        assert (actual.dtype, actual.shape) == (array.dtype, array.shape), name
        assert allow_nan or not np.isnan(actual).any(), f"{name} contains NaN"
        integer_dtype = f"u{array.itemsize}"
        np.testing.assert_array_equal(
            actual.view(integer_dtype), array.view(integer_dtype), err_msg=name
        )
