"""OpenVINO's CPU plugin, with one reused inference request that shares its inputs and outputs."""

from collections.abc import Iterator
from functools import partial

import openvino

from benchmarks.backends.onnx_graph import Graph, make_graph
from benchmarks.cases import Mode
from benchmarks.machine import get_candidate_thread_counts
from benchmarks.problem import Problem
from benchmarks.timing import Runner


def create_runners(problem: Problem, mode: Mode) -> Iterator[Runner]:
    """The mode `int8` is the same as `int16`, because OpenVINO's int8 requires calibration data."""
    graph = make_graph(problem)
    core = openvino.Core()
    model = core.read_model(graph.model)
    precisions = ["f32"]
    if mode != "inference" and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        precisions.append("bf16")
    for precision in precisions:
        for thread_count in get_candidate_thread_counts():
            config = {
                # The default is bfloat16 on CPUs that support it.
                "INFERENCE_PRECISION_HINT": precision,
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": thread_count,
            }
            request = core.compile_model(model, "CPU", config).create_infer_request()
            yield _create_request_runner(request, graph, thread_count)


def _create_request_runner(
    request: openvino.InferRequest, graph: Graph, thread_count: int
) -> Runner:
    for name, array in graph.inputs.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    run_request = partial(request.infer, share_inputs=True, share_outputs=True)
    return Runner(
        run_request, lambda: graph.convert_outputs(run_request().to_tuple()), thread_count
    )
