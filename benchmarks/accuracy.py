"""Prints each precision's RMS error against float64, on trained models and real inputs.

FASTLSTM_TEST_DATA is the directory of the test data. Resemblyzer is included if
FASTLSTM_RESEMBLYZER is the path of the wheel from `pip download --no-deps Resemblyzer==0.1.4`.
"""

import argparse
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

import fastlstm
from benchmarks import command_line, markdown
from benchmarks.backends.onnx_graph import make_graph
from benchmarks.cases import Case
from benchmarks.problem import Array, Problem
from fastlstm import interop, reference
from fastlstm._core.extras import require_extra

PARAMETERS_PER_LAYER = 4


def _make_lstm_problem(name: str, weights: Mapping[str, Array], x: Array) -> Problem:
    step_count, batch_size, input_size = x.shape
    hidden_size = weights["weight_hh_l0"].shape[1]
    layer_count = len(weights) // PARAMETERS_PER_LAYER
    layer = fastlstm.LSTM(input_size, hidden_size, layer_count)
    layer.load_state_dict(weights)
    case = Case(name, "LSTM", batch_size, step_count, input_size, hidden_size, layer_count)
    return Problem(case, layer, x, dy=x, state={})


def load_silero_problem(data_directory: Path) -> Problem:
    with np.load(data_directory / "data" / "silero_vad_case.npz") as archive:
        weights = {name: archive[name] for name in archive if name.endswith("_l0")}
        return _make_lstm_problem("Silero VAD", weights, archive["x"])


def load_resemblyzer_problem(data_directory: Path, wheel_path: str) -> Problem:
    # The checkpoint has the legacy format, which torch.load opens only with weights_only=False.
    checkpoint = zipfile.Path(wheel_path, "resemblyzer/pretrained.pt").read_bytes()
    weights = interop.read_layers(checkpoint)["model_state.lstm"].state_dict()
    x = np.load(data_directory / "data" / "librispeech_mel.npz")["x"]
    return _make_lstm_problem("Resemblyzer", weights, x)


def _run_pytorch(problem: Problem) -> Array:
    case = problem.case
    module = torch.nn.LSTM(case.input_size, case.hidden_size, case.layer_count)
    weights = problem.layer.params
    module.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return np.asarray(module(torch.tensor(problem.x))[0].detach())


def _simulate_bfloat16(problem: Problem) -> Array:
    """Converts only the GEMM operands to bfloat16, which gives a lower bound on its error."""
    weights = {name: torch.tensor(weight).double() for name, weight in problem.layer.params.items()}

    def apply_linear(inputs: torch.Tensor, suffix: str) -> torch.Tensor:
        weight = weights[f"weight_{suffix}"].bfloat16().double()
        return inputs.bfloat16().double() @ weight.T + weights[f"bias_{suffix}"]

    x = torch.tensor(problem.x)
    for layer_index in range(problem.case.layer_count):
        h = c = torch.zeros(problem.case.batch_size, problem.case.hidden_size)
        outputs = []
        for input_projection in apply_linear(x, f"ih_l{layer_index}"):
            i, f, g, o = (input_projection + apply_linear(h, f"hh_l{layer_index}")).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        x = torch.stack(outputs)
    return x.numpy()


def _run_onnx_runtime_int8(problem: Problem) -> Array:
    with require_extra("benchmark"):  # A local import, so that this module loads on Python 3.15.
        import onnxruntime

        from benchmarks.backends.onnx_runtime import quantize_graph

    graph = make_graph(problem)
    session = onnxruntime.InferenceSession(quantize_graph(graph).model)
    return graph.convert_outputs(session.run(None, graph.inputs))["y"]


METHODS: dict[str, Callable[[Problem], Array]] = {
    "float32": lambda problem: problem.layer(problem.x)[0],
    "PyTorch float32": _run_pytorch,
    "int16": lambda problem: problem.layer.quantize("int16")(problem.x)[0],
    "bfloat16": _simulate_bfloat16,
    "int8": lambda problem: problem.layer.quantize("int8")(problem.x)[0],
    "ONNX Runtime int8": _run_onnx_runtime_int8,
}


def compute_rms_errors(problem: Problem) -> dict[str, float]:
    expected = reference.run(problem.layer, problem.x)[0]
    return {
        name: float(np.sqrt(np.mean((run_method(problem) - expected) ** 2)))
        for name, run_method in METHODS.items()
    }


def add_options(parser: argparse.ArgumentParser) -> None:
    """This subcommand has no options."""


def run_benchmark(options: argparse.Namespace) -> None:
    data_directory = command_line.get_test_data_directory()
    problems = [load_silero_problem(data_directory)]
    if wheel_path := os.environ.get("FASTLSTM_RESEMBLYZER"):
        problems.append(load_resemblyzer_problem(data_directory, wheel_path))
    rows = [
        [problem.case.name, *(f"{error:.1e}" for error in compute_rms_errors(problem).values())]
        for problem in problems
    ]
    print(markdown.format_table(["Model", *METHODS], rows))
