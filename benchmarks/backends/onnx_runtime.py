"""ONNX Runtime's CPU execution provider, with and without I/O binding."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

import fastlstm
from benchmarks.backends.onnx_graph import Graph, make_graph
from benchmarks.cases import Mode
from benchmarks.machine import get_candidate_thread_counts
from benchmarks.problem import Problem
from benchmarks.timing import Results, Runner


def create_runners(problem: Problem, mode: Mode) -> Iterator[Runner]:
    """The mode `int16` runs in float32, because there are no 16-bit recurrent CPU kernels."""
    graph = make_graph(problem)
    yield from _create_graph_runners(graph)
    if mode == "int8" and problem.case.cell == "LSTM":
        yield from _create_graph_runners(quantize_graph(graph))


def quantize_graph(graph: Graph) -> Graph:
    """Applies dynamic quantization with per-channel scales, which is the more accurate variant."""
    logging.getLogger().setLevel(logging.ERROR)  # quantize_dynamic warns on the root logger.
    # Without VNNI, the 16-bit accumulators saturate unless the weights have 7 bits.
    lacks_vnni = fastlstm.info()["available_isas"][-1] == "avx2"
    model = onnx.load_from_string(graph.model)
    with TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        quantize_dynamic(model, path, per_channel=True, reduce_range=lacks_vnni)
        return replace(graph, model=path.read_bytes())


def _create_graph_runners(graph: Graph) -> Iterator[Runner]:
    for thread_count in get_candidate_thread_counts():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
        yield _create_session_runner(session, graph, thread_count)
        yield _create_io_binding_runner(session, graph, thread_count)


def _create_session_runner(
    session: onnxruntime.InferenceSession, graph: Graph, thread_count: int
) -> Runner:
    run_session = partial(session.run, list(graph.output_shapes), graph.inputs)
    return Runner(run_session, lambda: graph.convert_outputs(run_session()), thread_count)


def _create_io_binding_runner(
    session: onnxruntime.InferenceSession, graph: Graph, thread_count: int
) -> Runner:
    binding = session.io_binding()
    for name, array in graph.inputs.items():
        binding.bind_cpu_input(name, array)
    for name, shape in graph.output_shapes.items():
        output = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
        binding.bind_ortvalue_output(name, output)
    run_session = partial(session.run_with_iobinding, binding)

    def compute_results() -> Results:
        run_session()
        return graph.convert_outputs(binding.copy_outputs_to_cpu())

    return Runner(run_session, compute_results, thread_count)
