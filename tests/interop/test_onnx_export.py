"""Exported models in runtimes other than ONNX Runtime, and after importing them again."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlstm import interop
from tests.interop.checks import (
    assert_values_close,
    draw_choice,
    run_onnx,
    run_onnx_reference,
    run_openvino,
)
from tests.support.assertions import assert_close
from tests.support.frameworks import import_or_skip
from tests.support.problems import create_random_layer, make_problem, sample_normal, split_state
from tests.support.strategies import ACTIVATION_COUNTS

onnx = import_or_skip("onnx")

CELLS = [
    ("LSTM", {}),
    ("LSTM", {"coupled": True}),
    ("GRU", {}),
    ("GRU", {"reset_after": False}),
    ("RNN", {}),
]
TOPOLOGIES = [
    {},
    {"reverse": True, "bias": False},
    {"bidirectional": True, "num_layers": 2, "batch_first": True},
]


def assert_export_matches_reference(run_model, cell, options, lengths=None):
    options = dict(options)
    layer = create_random_layer(cell, 3, 4, options.pop("num_layers", 1), **options)
    problem = make_problem(layer, 5, 3)
    inputs = {"x": problem.x} | dict(zip(["h0", "c0"], split_state(problem.state), strict=False))
    if lengths:
        inputs["lengths"] = problem.keywords["lengths"] = np.int32(lengths)
    model = interop.to_onnx(layer, state=True, lengths=bool(lengths))
    assert_close(run_model(model, inputs), problem.infer_with_reference(), 1e-5)


@pytest.mark.parametrize("run_model", [run_onnx, run_openvino, run_onnx_reference])
@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize(("cell", "options"), CELLS, ids=str)
def test_exported_cell_matches_reference_in_each_runtime(cell, options, topology, run_model):
    assert_export_matches_reference(run_model, cell, options | topology)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize("coupled", [False, True])
def test_exported_peepholes_match_reference_in_onnx_evaluator(coupled, topology):
    options = {"coupled": coupled, "peephole": "diagonal"}
    assert_export_matches_reference(run_onnx_reference, "LSTM", options | topology)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize(("cell", "options"), CELLS, ids=str)
def test_exported_clip_activations_and_lengths_match_reference_in_openvino(cell, options, topology):
    activations = [*["sigmoid", "tanh"][: ACTIVATION_COUNTS[cell] - 1], "relu"]
    options = options | topology | {"gate_clip": 0.5, "activations": activations}
    assert_export_matches_reference(run_openvino, cell, options, lengths=[2, 0, 5])


@pytest.mark.parametrize(("cell", "cell_options"), CELLS, ids=str)
@settings(max_examples=50)
@given(data=st.data())
def test_round_trip_preserves_options_and_outputs(cell, cell_options, data):
    draw = partial(draw_choice, data)
    options = cell_options | draw({}, {"reverse": True}, {"bidirectional": True})
    options |= {"bias": draw(True, False), "batch_first": draw(True, False)}
    options |= {"gate_clip": draw(None, 0.75), "recurrent_dropout": draw(0, 0.1)}
    options["activations"] = draw(None, [("hard_sigmoid", 0.25, 0.375)] * ACTIVATION_COUNTS[cell])
    if cell == "LSTM":
        options["peephole"] = draw(None, "diagonal")
    layer = create_random_layer(cell, 3, 4, draw(1, 2, 3), **options)
    model = interop.to_onnx(layer, state=draw(False, True), lengths=draw(False, True))
    onnx.checker.check_model(model, full_check=True)
    x = y = sample_normal(5, 2, 3)
    for imported in interop.read_layers(model.SerializeToString()).values():
        assert imported.config == replace(layer.config, num_layers=1, input_size=y.shape[-1])
        y = imported(y)[0]
    assert_values_close(y, layer(x)[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_assumed_layout_overrides_recorded_layout(batch_first):
    model = interop.to_onnx(create_random_layer("GRU", 3, 4, batch_first=True))
    (layer,) = interop.read_layers(model, {"batch_first": batch_first}).values()
    assert layer.batch_first == batch_first


def test_merged_model_preserves_layout_of_each_layer():
    first = interop.to_onnx(create_random_layer("GRU", 3, 4, batch_first=True))
    second = interop.to_onnx(create_random_layer("GRU", 4, 4))
    merged = onnx.compose.merge_models(first, second, [("y", "x")], prefix1="a_", prefix2="b_")
    layouts = {name: layer.batch_first for name, layer in interop.read_layers(merged).items()}
    assert layouts == {"a_gru_l0": True, "b_gru_l0": False}


def test_dynamic_quantization_preserves_recorded_layout(tmp_path):
    quantization = import_or_skip("onnxruntime.quantization")
    interop.to_onnx(create_random_layer("LSTM", 3, 4, batch_first=True), tmp_path / "model.onnx")
    quantization.quantize_dynamic(tmp_path / "model.onnx", tmp_path / "quantized.onnx")
    (layer,) = interop.read_layers(tmp_path / "quantized.onnx").values()
    assert layer.batch_first


def test_reexport_of_coupled_lstm_with_zero_forget_rows_matches_layer():
    path = Path(__file__).parents[1] / "fixtures/version_2/onnx_coupled.onnx"
    (layer,) = interop.read_layers(path).values()
    x = sample_normal(5, 3, 2)
    assert_values_close(run_onnx_reference(interop.to_onnx(layer), {"x": x})["y"], layer(x)[0])
