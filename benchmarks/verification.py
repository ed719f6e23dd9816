"""The check that two implementations compute the same results, before they are timed."""

import numpy as np

from benchmarks.cases import Mode
from benchmarks.timing import Results

# Relative to an array's maximum magnitude. 2e-4 accepts float32 error and rejects bfloat16 error.
TOLERANCES: dict[Mode, float] = {
    "inference": 2e-4,
    "training": 2e-4,
    "int16_training": 5e-3,
    "int8_training": 0.2,
    "int16": 0.1,
    "int8": 0.5,
}


def assert_results_close(actual: Results, expected: Results, tolerance: float, label: str) -> None:
    for name, expected_array in expected.items():
        np.testing.assert_allclose(
            actual[name],
            expected_array,
            rtol=0,
            atol=tolerance * np.abs(expected_array).max(),
            equal_nan=False,
            err_msg=f"{label}: {name}",
            strict=True,  # Also compares the shapes and dtypes.
        )
