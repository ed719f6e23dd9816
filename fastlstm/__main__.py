"""Runs the worked example forward and backward, and compares it with the NumPy reference."""

import argparse
import io
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

import fastlstm
from fastlstm import reference
from fastlstm._core.checks.array_checks import Array

BATCH_SIZE = 64
STEP_COUNT = 20
INPUT_SIZE = 200
HIDDEN_SIZE = 128
TOLERANCES = {"float32": 1e-5, "int16": 1e-3}
MIN_REPEAT_COUNT = 5
MIN_TOTAL_SECONDS = 0.25


def _measure_median_ms(function: Callable[[], object]) -> float:
    time.sleep(0.2)  # Waits until the previous call's worker threads stop spinning.
    durations: list[float] = []
    while len(durations) < MIN_REPEAT_COUNT or sum(durations) < MIN_TOTAL_SECONDS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1e3 * float(np.median(durations))


def _run_forward(lstm: fastlstm.LSTM, x: Array, dy: Array) -> list[Array]:
    return [lstm(x)[0]]


def _run_reference_forward(lstm: fastlstm.LSTM, x: Array, dy: Array, dtype: str) -> list[Array]:
    return [reference.run(lstm, x, dtype=dtype)[0]]


def _compute_gradients(lstm: fastlstm.LSTM, x: Array, dy: Array) -> list[Array]:
    grads = lstm.backward(lstm.forward(x)[2], dy)
    return [grads.x, *(grads.params[name] for name in lstm.params)]


def _compute_reference_gradients(
    lstm: fastlstm.LSTM, x: Array, dy: Array, dtype: str
) -> list[Array]:
    grads = reference.backward(reference.forward(lstm, x, dtype=dtype)[2], dy)
    return [grads.x, *(grads.params[name] for name in lstm.params)]


def _compute_relative_error(actual: list[Array], expected: list[Array]) -> float:
    errors = [
        abs(actual_array - expected_array).max() / abs(expected_array).max()
        for actual_array, expected_array in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))


def main() -> None:
    argparse.ArgumentParser(prog="python -m fastlstm", description=__doc__).parse_args()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCH_SIZE, STEP_COUNT, INPUT_SIZE), dtype=np.float32)
    dy = rng.standard_normal((BATCH_SIZE, STEP_COUNT, HIDDEN_SIZE), dtype=np.float32)
    lstm = fastlstm.LSTM(INPUT_SIZE, HIDDEN_SIZE, batch_first=True, seed=0)
    int16_lstm = fastlstm.LSTM(INPUT_SIZE, HIDDEN_SIZE, batch_first=True, precision="int16", seed=0)
    info = fastlstm.info()
    print(f"fastlstm {fastlstm.__version__}: {info['isa']} kernels, threads: {info['threads']}\n")
    input_description = f"{BATCH_SIZE} sentences × {STEP_COUNT} words × {INPUT_SIZE} features"
    print(f"{input_description} through {lstm.summary()}\n")

    print(f"{'':20}{'precision':10}{'error':>6}{'fastlstm':>12}{'NumPy':>12}{'speed-up':>10}")
    failures = []
    for name, run_engine, run_reference in (
        ("forward", _run_forward, _run_reference_forward),
        ("forward + backward", _compute_gradients, _compute_reference_gradients),
    ):
        expected = run_reference(lstm, x, dy, "float64")
        reference_ms = _measure_median_ms(partial(run_reference, lstm, x, dy, "float32"))
        for precision, layer in (("float32", lstm), ("int16", int16_lstm)):
            error = _compute_relative_error(run_engine(layer, x, dy), expected)
            engine_ms = _measure_median_ms(partial(run_engine, layer, x, dy))
            timings = f"{engine_ms:9.2f} ms{reference_ms:9.2f} ms{reference_ms / engine_ms:9.1f}×"
            print(f"{name:20}{precision:10}{error:6.0e}{timings}")
            if not error <= TOLERANCES[precision]:
                failures.append(f"The error of {precision} is above {TOLERANCES[precision]}")
    print("\nThe error is against the float64 reference, relative to the largest value.")
    if failures:
        raise SystemExit(f"{failures[0]}: this build gives wrong results.")


if __name__ == "__main__":
    # On Windows a pipe has a legacy encoding, which may lack the sign ×.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")
    main()
