"""The thread pool: size limits, idle sleep, affinity, fork and backoff under contention."""

import os
import sys

import pytest

import fastlstm
from tests.support.frameworks import import_or_skip
from tests.support.platforms import get_python_output

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets affinity"),
    pytest.mark.skipif(fastlstm.get_num_threads() < 2, reason="needs two cores"),
]

PRELUDE = """
import os, subprocess, sys, time, numpy as np, fastlstm, _fastlstm
def list_thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))
def list_worker_ids():
    return list_thread_ids() - initial_thread_ids
def get_last_call():
    return fastlstm.info()["last_call"]
def call_until(condition):
    while lstm(x) and not condition():
        pass
lstm = fastlstm.LSTM(64, 128)
x = np.ones((50, 64, 64), np.float32)
initial_thread_ids = list_thread_ids()
"""


def run_script(code, **variables):
    return get_python_output(PRELUDE + code, timeout=60, env=os.environ | variables).split()


def test_info_reports_plan_of_last_call():
    assert run_script("""
call_until(lambda: get_last_call()["threads"] > 1)
print(get_last_call()["split"])
fastlstm.LSTM(2, 3)(np.ones((4, 2)))
print(get_last_call() == {"threads": 1, "split": "none", "crowded": False})
_fastlstm.set_core_count_override(2)
lstm.stream().step(x[0, 0])
print(get_last_call()["split"])
""") == ["rows", "True", "units"]


def test_call_starts_only_required_workers_and_idle_workers_sleep():
    assert run_script("""
small_lstm = fastlstm.LSTM(2, 3)
small_x = np.ones((4, 3, 2))
small_lstm(small_x)
_fastlstm.set_core_count_override(64)
fastlstm.set_num_threads(64)
small_lstm(small_x)
time.sleep(0.5)
print([open(f"/proc/self/task/{task}/stat").read().split()[2] for task in list_worker_ids()])
""") == ["['S',", "'S']"]


def test_workers_inherit_caller_affinity():
    assert run_script("""
call_until(list_worker_ids)
_fastlstm.set_core_count_override(2)
one_core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, one_core)
call_until(lambda: any(os.sched_getaffinity(task) == one_core for task in list_worker_ids()))
print(get_last_call()["threads"])
""") == ["2"]


def test_pool_stops_before_fork_and_restarts_in_both_processes():
    assert run_script("""
call_until(list_worker_ids)
worker_ids = list_worker_ids()
child = os.fork()
call_until(lambda: not worker_ids & list_thread_ids() and get_last_call()["threads"] > 1)
if child == 0:
    os._exit(0)
print(os.waitpid(child, 0)[1])
""") == ["0"]


@pytest.mark.skipif(not fastlstm.info()["openmp"], reason="only OpenMP binds threads")
def test_workers_use_other_cores_if_openmp_binds_caller():
    assert run_script(
        """
call_until(lambda: get_last_call()["threads"] > 1)
print(len({min(os.sched_getaffinity(task)) for task in list_worker_ids() | {os.getpid()}}) > 1)
""",
        OMP_PROC_BIND="true",
    ) == ["True"]


@pytest.mark.parametrize("pool", ["native", "torch"])
def test_calls_back_off_under_contention_and_recover(pool):
    if pool == "torch":
        import_or_skip("torch")
    assert run_script(f"""
{"import torch" if pool == "torch" else ""}
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
fastlstm.set_num_threads(2)
busy_loop = "import signal; signal.alarm(60)\\nwhile True: pass"
competitors = [subprocess.Popen([sys.executable, "-c", busy_loop]) for _ in range(4)]
call_until(lambda: get_last_call()["crowded"])
print(get_last_call()["threads"])
for process in competitors:
    process.kill()
call_until(lambda: not get_last_call()["crowded"])
print(get_last_call()["threads"])
""") == ["1", "2"]
