"""fastlstm with its default settings.

Only the public API is used, because `compare` also runs this module on older builds.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import fastlstm
from benchmarks.cases import TRAINING_MODES, TRAINING_PRECISIONS, Mode
from benchmarks.problem import Array, Problem, State, create_layer, join_state, split_state
from benchmarks.timing import Results, Runner


def create_runners(problem: Problem, mode: Mode) -> Iterator[Runner]:
    yield create_runner(problem, mode)


def create_runner(problem: Problem, mode: Mode) -> Runner:
    if mode in TRAINING_MODES:
        return _create_training_runner(problem, _create_training_layer(problem, mode))
    layer = _create_inference_layer(problem, mode)
    x = problem.x
    state = join_state(list(problem.state.values()))
    lengths = problem.case.make_lengths()

    def run_inference() -> tuple[Array, State[Array]]:
        return layer(x, state, lengths=lengths)

    return Runner(
        run_inference,
        lambda: convert_outputs(problem, *run_inference()),
        fastlstm.get_num_threads(),
    )


def create_stream_runner(problem: Problem, mode: Mode) -> Runner:
    """Returns a runner for one step of `batch_size` evenly spaced rows of a stream."""
    case = problem.case
    row_count = case.stream_batch_size or case.batch_size
    active_rows = None
    if case.batch_size < row_count:
        active_rows = np.arange(0, row_count, row_count // case.batch_size)
    stream = _create_inference_layer(problem, mode).stream(row_count)
    output = np.empty((case.batch_size, case.hidden_size), np.float32)
    run_step = partial(stream.step, problem.x[0], rows=active_rows, out=output)
    return Runner(run_step, lambda: {"y": run_step().copy()}, fastlstm.get_num_threads())


def _create_inference_layer(
    problem: Problem, mode: Mode
) -> fastlstm.Recurrent | fastlstm.Quantized:
    if mode == "int16" or mode == "int8":
        return problem.layer.quantize(mode)
    return problem.layer


def _create_training_layer(problem: Problem, mode: Mode) -> fastlstm.Recurrent:
    if mode == "training":
        return problem.layer
    layer = create_layer(problem.case, precision=TRAINING_PRECISIONS[mode])
    layer.load_state_dict(problem.layer.state_dict())
    return layer


def _create_training_runner(problem: Problem, layer: fastlstm.Recurrent) -> Runner:
    x = problem.x
    dy = problem.dy
    state = join_state(list(problem.state.values()))
    lengths = problem.case.make_lengths()

    def run_training_step() -> tuple[Array, State[Array], fastlstm.Gradients]:
        discard_packed_weights(layer)
        y, final_state, tape = layer.forward(x, state, lengths=lengths)
        return y, final_state, layer.backward(tape, dy)

    return Runner(
        run_training_step,
        lambda: convert_outputs(problem, *run_training_step()),
        fastlstm.get_num_threads(),
    )


def discard_packed_weights(layer: fastlstm.Recurrent) -> None:
    """An empty update invalidates the packed weights as an optimizer step does, at no cost."""
    layer.params.update({})


def convert_outputs(
    problem: Problem,
    y: Array,
    final_state: State[Array],
    gradients: fastlstm.Gradients | None = None,
) -> Results:
    results = {"y": y}
    if problem.state:
        results |= split_state(final_state)
    if gradients is not None:
        results |= {"dx": gradients.x, **gradients.params}
    return results
