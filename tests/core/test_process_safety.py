"""Safety within a host process: threads, fork, signals and the floating-point mode."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastlstm
from tests.support.assertions import assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.platforms import IS_X86, force_thread_count, get_python_output, require_posix
from tests.support.problems import create_random_layer

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets affinity")


@pytest.mark.parametrize("thread_count", [1, 2])
def test_denormals_are_flushed_on_all_threads_and_caller_mode_is_restored(thread_count):
    force_thread_count(thread_count)
    rnn = fastlstm.RNN(1, 1, bias=False, activations=["identity"])
    rnn.load_state_dict({"weight_ih_l0": [[0]], "weight_hh_l0": [[0.5]]})
    y, _, tape = rnn.forward(np.zeros((200, 64, 1)), np.ones((1, 64, 1)))
    norms = rnn.backward(tape, None, np.ones((1, 64, 1))).step_norms
    smallest_normal = np.finfo(np.float32).tiny
    assert y[y > 0].min() == smallest_normal
    assert norms[norms > 0].min() == 8 * smallest_normal
    assert float(smallest_normal / np.float32(4)) == 2.0**-128


def test_long_call_releases_gil():
    lstm = create_random_layer("LSTM", 8, 128)
    x = np.broadcast_to(np.ones(8, np.float32), (10**5, 1, 8))
    thread = threading.Thread(target=lstm, args=(x,), kwargs={"return_sequences": False})
    lstm(x[:1])
    thread.start()
    iteration_count = 0
    while thread.is_alive():
        time.sleep(0.001)
        iteration_count += 1
    assert iteration_count > 10


FORKED_POOL_SCRIPT = """
import multiprocessing, numpy as np
{before_definition}
x = np.random.default_rng(0).standard_normal((50, 32, 64))
def run_lstm(_):
    import fastlstm
    return fastlstm.LSTM(64, 128, seed=0)(x)[0]
{after_definition}
with multiprocessing.get_context("fork").Pool(5) as pool:
    results = pool.map_async(run_lstm, range(5), 1).get(30)
assert all(np.array_equal(y, run_lstm(0)) for y in results)
"""
USE_TORCH = "import torch; torch.ones(10**6).exp().sum()"


@require_posix("fork")
@pytest.mark.parametrize(
    ("before_definition", "after_definition"),
    [
        ("", "run_lstm(0)"),
        (USE_TORCH, "run_lstm(0)"),
        ("", f"run_lstm(0); {USE_TORCH}"),
        (USE_TORCH, ""),
    ],
    ids=["without torch", "after torch", "before torch", "first imported in the child"],
)
def test_forked_workers_match_parent_result(before_definition, after_definition):
    if "torch" in before_definition + after_definition:
        import_or_skip("torch")
    get_python_output(
        FORKED_POOL_SCRIPT.format(
            before_definition=before_definition, after_definition=after_definition
        )
    )


@require_posix("fork")
def test_forked_child_can_use_stream_locked_by_parent_thread():
    get_python_output("""
        import fastlstm, numpy as np, os, signal, threading, time
        stream = fastlstm.LSTM(8, 256).stream()
        threading.Thread(target=stream, args=(np.ones((100_000, 8)),), daemon=True).start()
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            signal.alarm(10)
            stream.reset()
            os._exit(0 if stream.step(np.ones(8)).any() else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.fixture
def assert_interruptible():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timers = []

    def call_with_timer(delay_seconds, function, arguments, keywords):
        timers.append(threading.Timer(delay_seconds, signal.raise_signal, [signal.SIGINT]))
        timers[-1].start()  # On a contended CPU the signal can arrive before this returns.
        function(*arguments, **keywords)

    def assert_raises_on_sigint(delay_seconds, function, *arguments, **keywords):
        with pytest.raises(KeyboardInterrupt):
            call_with_timer(delay_seconds, function, arguments, keywords)

    yield assert_raises_on_sigint
    for timer in timers:
        timer.cancel()
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(("batch_size", "thread_count"), [(1, 1), (1, 2), (64, 3)])
def test_sigint_interrupts_long_call(assert_interruptible, batch_size, thread_count):
    force_thread_count(thread_count)
    lstm = create_random_layer("LSTM", 8, 128, 2)
    x = np.broadcast_to(np.ones(8, np.float32), (10**12, batch_size, 8))
    expected_output = lstm(x[:5])[0]
    assert_interruptible(0.05, lstm, x, return_sequences=False)
    assert_array_equal(lstm(x[:5])[0], expected_output)


def test_interrupted_backward_leaves_tape_usable(assert_interruptible):
    lstm = create_random_layer("LSTM", 8, 512)
    y, _, tape = lstm.forward(np.ones((4000, 1, 8)))
    expected = lstm.backward(tape, y).x
    assert_interruptible(0.005, lstm.backward, tape, y)
    assert_array_equal(lstm.backward(tape, y).x, expected)


@pytest.mark.parametrize("call_kind", ["chunk", "chunk of one step", "step", "step into a view"])
def test_interrupted_stream_preserves_state(assert_interruptible, call_kind):
    step_count, batch_size = (20_000, 1) if call_kind == "chunk" else (1, 20_000)
    stream = create_random_layer("LSTM", 8, 256, 2).stream(batch_size)
    x = np.ones((step_count, batch_size, 8), np.float32)
    out = np.empty((batch_size, 512), np.float32)[:, ::2] if "view" in call_kind else None
    call, x = (stream, x) if "chunk" in call_kind else (stream.step, x[0])
    stream.step(np.ones((batch_size, 8)))
    initial_state = stream.state
    assert_interruptible(0.005, call, x, out=out)
    assert_array_equal(stream.state, initial_state)


def test_sigint_interrupts_call_with_large_batch(assert_interruptible):
    lstm = create_random_layer("LSTM", 8, 16, 2)
    x = np.broadcast_to(np.ones(8, np.float32), (1000, 10**6, 8))
    assert_interruptible(0.05, lstm, x, return_sequences=False)


SMALL_STACK_SCRIPT = """
import copy, threading, numpy as np, fastlstm
{setup}
expected = compute_results()
results = []
for kibibytes in range(32, 128, 4):  # The minimum depends on the version of Python.
    try:
        threading.stack_size(kibibytes << 10)
        break
    except ValueError:
        pass
thread = threading.Thread(target=lambda: results.append(compute_results()))
thread.start()
thread.join()
assert all(np.array_equal(*pair) for pair in zip(results[0], expected, strict=True))
"""
NUMPY_SETUP = """
x = np.ones((9, 60, 300))
original = fastlstm.LSTM(300, 64, 2, layer_norm=True, seed=0)
original.quantize("int8")(x)
def compute_results():
    layer = copy.copy(original)
    y, _, tape = layer.forward(x)
    int16, int8 = (layer.quantize(precision) for precision in ("int16", "int8"))
    return [layer.backward(tape, y).x, int16(x)[0], int8(x)[0], int8.stream(60).step(x[0])]
"""
TORCH_SETUP = """
import torch, fastlstm.torch
cell = fastlstm.torch.LSTMCell(300, 64)
x = torch.ones(5, 300)
def compute_results():
    with torch.no_grad():
        return cell(x)
"""


@pytest.mark.skipif(not IS_X86, reason="the minimum stack size is larger on other CPUs")
@pytest.mark.parametrize("setup", [NUMPY_SETUP, TORCH_SETUP], ids=["numpy", "torch"])
def test_calls_run_on_minimum_thread_stack_size(setup):
    if "torch" in setup:
        import_or_skip("torch")
    get_python_output(
        SMALL_STACK_SCRIPT.format(setup=setup), env=os.environ | {"OMP_STACKSIZE": "32K"}
    )


COUNT_THREADS_SCRIPT = """
import os, numpy as np, threadpoolctl
{before_import}
import fastlstm
lstm = fastlstm.LSTM(64, 128)
x = np.ones((50, 64, 64))
{after_import}
thread_count = len(os.listdir("/proc/self/task"))
lstm.backward(lstm.forward(x)[2], None)
print(fastlstm.get_num_threads(), len(os.listdir("/proc/self/task")) - thread_count)
"""


@linux_only
@pytest.mark.parametrize(
    ("before_import", "after_import"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '1'", ""),
        ("", "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"),
        ("", "threadpoolctl.threadpool_limits(1, 'openmp')"),
        ("", "fastlstm.set_num_threads(64); threadpoolctl.threadpool_limits(1, 'openmp')"),
        ("", "fastlstm.set_num_threads(1)"),
    ],
)
def test_thread_limit_of_one_starts_no_worker(before_import, after_import):
    if "threadpool_limits" in after_import and not fastlstm.info()["openmp"]:
        pytest.skip("threadpoolctl sets OpenMP's limit")
    assert get_python_output(
        COUNT_THREADS_SCRIPT.format(before_import=before_import, after_import=after_import)
    ).split() == ["1", "0"]


@pytest.mark.parametrize("batch_size", [1, 100])
def test_results_are_unchanged_if_openmp_grants_fewer_threads(batch_size):
    code = f"""
        import sys, types
        from tests.support.assertions import assert_bitwise_equal
        from tests.support.problems import create_random_layer
        from tests.support.problems import make_problem
        from tests.support.platforms import force_thread_count
        sys.modules["torch"] = types.ModuleType("torch")  # Selects the OpenMP executor.
        layer = create_random_layer("LSTM", 9, 100, 2, bidirectional=True)
        problem = make_problem(layer, 9, {batch_size})
        force_thread_count(1)
        expected = problem.train()
        force_thread_count(8)
        assert_bitwise_equal(problem.train(), expected)
    """
    get_python_output(
        code, env=os.environ | {"OMP_THREAD_LIMIT": "3"}, cwd=Path(__file__).parents[2]
    )


def test_calls_use_consistent_snapshots_during_weight_assignment():
    layer = create_random_layer("LSTM", 16, 48, 2)
    x = np.ones((10, 4, 16))
    versions = [create_random_layer("LSTM", 16, 48, 2, seed=seed) for seed in range(2)]
    valid_outputs = {version(x)[0].tobytes() for version in versions}
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(lambda: layer(x)[0].tobytes()) for _ in range(1500)]
        while not calls[-1].done():
            versions.reverse()
            layer.load_state_dict(versions[0].state_dict())
    assert {call.result() for call in calls} <= valid_outputs


def test_interpreter_exits_cleanly_while_daemon_threads_compute():
    get_python_output("""
        import fastlstm, numpy as np, threading, time
        lstm = fastlstm.LSTM(8, 64)
        x = np.ones((20, 8), np.float32)
        def run_forever():
            while True:
                lstm(x)
        for _ in range(3):
            threading.Thread(target=run_forever, daemon=True).start()
        time.sleep(0.05)
    """)


def test_gil_is_released_only_for_large_calls():
    """With a 1000 s switch interval, a waiting thread runs only if a call releases the GIL."""
    get_python_output("""
        import sys, threading, time, numpy as np, fastlstm
        lstm = fastlstm.LSTM(128, 128)
        x = np.ones((2000, 1, 128), np.float32)
        stream = lstm.stream()
        wakeups = []
        def run_small_calls():
            return stream.step(x[0]), lstm(x[:1])
        def record_wakeups():
            while True:
                wakeups.append(time.sleep(0.0001))
        run_small_calls()
        sys.setswitchinterval(1000)
        threading.Thread(target=record_wakeups, daemon=True).start()
        initial_count = len(wakeups)
        for _ in range(2000):
            run_small_calls()
        assert len(wakeups) == initial_count
        for _ in range(20):
            lstm(x)
        assert len(wakeups) > initial_count
    """)
