"""NumPy: fastlstm's vectorized reference implementation, in float32."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from benchmarks.backends.native import convert_outputs
from benchmarks.cases import TRAINING_MODES, Mode
from benchmarks.machine import get_candidate_thread_counts
from benchmarks.problem import Array, Problem, State, join_state
from benchmarks.timing import Runner
from fastlstm import Gradients, reference


def create_runners(problem: Problem, mode: Mode) -> Iterator[Runner]:
    layer = problem.layer
    x = problem.x
    state = join_state(list(problem.state.values()))
    lengths = problem.case.make_lengths()

    def run_inference() -> tuple[Array, State[Array], None]:
        y, final_state = reference.run(layer, x, state, lengths=lengths, dtype=np.float32)
        return y, final_state, None

    def run_training_step() -> tuple[Array, State[Array], Gradients | None]:
        y, final_state, tape = reference.forward(layer, x, state, lengths=lengths, dtype=np.float32)
        return y, final_state, reference.backward(tape, problem.dy)

    call = run_training_step if mode in TRAINING_MODES else run_inference
    blas = ThreadpoolController().select(user_api="blas")
    for thread_count in get_candidate_thread_counts():
        limit_threads = partial(blas.limit, limits=thread_count)
        yield Runner(call, lambda: convert_outputs(problem, *call()), thread_count, limit_threads)
