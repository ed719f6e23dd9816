"""Threads that share a layer get the results of a single thread, with or without the GIL."""

import copy
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastlstm
from fastlstm import nn
from tests.support.assertions import assert_array_equal, assert_bitwise_equal
from tests.support.platforms import run_python
from tests.support.problems import create_random_layer, make_problem

THREAD_COUNT = 6


def run_concurrently(function):
    """Returns function(thread_index) for each of several threads that start at the same time."""
    barrier = threading.Barrier(THREAD_COUNT)

    def wait_and_run(thread_index):
        barrier.wait()
        return function(thread_index)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(wait_and_run, range(THREAD_COUNT)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="Python has a GIL")
def test_import_does_not_enable_gil(tmp_path):
    result = run_python(
        """
        import sys, fastlstm, fastlstm.nn
        fastlstm.LSTM(2, 3).save("layer.safetensors")
        fastlstm.load("layer.safetensors")([[1, 2]])
        print(sys._is_gil_enabled())
        """,
        cwd=tmp_path,
    )
    assert result.stdout.split() == ["False"], result.stderr


@pytest.mark.parametrize("precision", [None, "int16"])
@pytest.mark.parametrize("step_count", [1, 8])
def test_concurrent_weight_packing_is_safe_for_recurrent_layer(precision, step_count):
    problem = make_problem(create_random_layer("LSTM", 48, 48, precision=precision), step_count, 8)
    expected = problem.train()
    for _ in range(40):
        problem.layer = copy.deepcopy(problem.layer)
        for actual in run_concurrently(lambda _: problem.train()):
            assert_bitwise_equal(actual, expected)


def test_concurrent_weight_packing_is_safe_for_linear_layer():
    x = np.random.default_rng(0).standard_normal((9, 40))

    def compute_results(linear):
        y, tape = linear.forward(x)
        return {"y": y, "dx": linear.backward(tape, y).x}

    expected = compute_results(nn.Linear(40, 30, seed=0))
    for _ in range(100):
        linear = nn.Linear(40, 30, seed=0)
        for actual in run_concurrently(lambda _, linear=linear: compute_results(linear)):
            assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_per_thread_streams_are_independent(is_quantized):
    layer = create_random_layer("GRU", 48, 48)
    layer = layer.quantize("int8") if is_quantized else layer
    x = np.random.default_rng(0).standard_normal((THREAD_COUNT, 500, 48), np.float32)

    def run_stream(thread_index):
        stream = layer.stream()
        return [stream.step(x_t) for x_t in x[thread_index]]

    assert_array_equal(run_concurrently(run_stream), [layer(sequence)[0] for sequence in x])


def test_shared_stream_applies_every_step():
    counter = fastlstm.RNN(1, 1, bias=False, activations=["identity"])
    counter.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[1]]})
    stream = counter.stream()
    one = np.ones(1, np.float32)
    totals = run_concurrently(lambda _: [stream.step(one)[0] for _ in range(500)])
    assert sorted(np.ravel(totals)) == list(range(1, THREAD_COUNT * 500 + 1))


def test_call_uses_one_weight_snapshot_during_concurrent_loads():
    layer, other = (create_random_layer("LSTM", 8, 16, seed=seed) for seed in range(2))
    x = np.random.default_rng(0).standard_normal((3, 2, 8), np.float32)
    versions = [layer.state_dict(), other.state_dict()]
    expected = {layer(x)[0].tobytes(), other(x)[0].tobytes()}

    def run_forward_or_load_weights(thread_index):
        outputs = set()
        for iteration in range(300):
            if thread_index < 2:
                layer.load_state_dict(versions[iteration % 2])
            outputs.add(layer(x)[0].tobytes())
        return outputs

    assert set.union(*run_concurrently(run_forward_or_load_weights)) == expected
