"""Selects the test cases for the current back end.

PyTorch needs no compilation, so it runs every case. JAX and TensorFlow run the tests of their own
behaviour, and a subset of the cases whose logic all back ends share.
"""

import keras
import pytest

BACKEND = keras.backend.backend()
RUNS_ALL_CASES = BACKEND == "torch"

backend_independent = pytest.mark.skipif(
    not RUNS_ALL_CASES, reason="is independent of the back end, and runs on torch"
)


def require_backend(name):
    return pytest.mark.skipif(name != BACKEND, reason=f"is specific to the {name} back end")


def select_cases(all_cases, *, subset):
    return list(all_cases if RUNS_ALL_CASES else subset)
