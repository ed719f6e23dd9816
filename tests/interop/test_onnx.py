"""Compares ONNX imports and exports with ONNX Runtime and with ONNX's backend tests."""

import importlib
import os
import shutil
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastlstm
from fastlstm import interop, nn
from tests.interop.checks import (
    ONNX_ACTIVATIONS,
    ONNX_GATE_ACTIVATIONS,
    assert_values_close,
    draw_choice,
    run_onnx,
    run_onnx_reference,
)
from tests.support.assertions import assert_close
from tests.support.frameworks import import_or_skip
from tests.support.problems import (
    create_random_layer,
    join_state,
    make_problem,
    sample_normal,
    split_state,
)
from tests.support.strategies import ACTIVATION_COUNTS

onnx = import_or_skip("onnx")
helper = onnx.helper
numpy_helper = onnx.numpy_helper
GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}


def make_model(nodes, inputs, outputs, constants, **options):
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in inputs.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, **options)


def make_weights(cell="GRU", direction_count=1, input_size=3, hidden_size=4):
    row_count = GATE_COUNTS[cell] * hidden_size
    shapes = {"W": (row_count, input_size), "R": (row_count, hidden_size), "B": (2 * row_count,)}
    return {
        name: 0.4 * sample_normal(direction_count, *shape, seed=ord(name))
        for name, shape in shapes.items()
    }


def make_gru_node(*optional_inputs, y="y", **attributes):
    return helper.make_node(
        "GRU", ["x", *"WRB", *optional_inputs], [y], hidden_size=4, **attributes
    )


def make_gru_model(nodes, constants=None, **options):
    constants = make_weights() if constants is None else constants
    return make_model(nodes, {"x": sample_normal(5, 2, 3)}, ["y"], constants, **options)


def assert_matches_model(layer, model, run_model=run_onnx_reference):
    x = sample_normal(5, 2, 3)
    assert_values_close(layer(x)[0], run_model(model, {"x": x})["y"][:, 0])


@pytest.fixture(scope="module")
def import_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"

    def save_and_read(model, assume=None):
        onnx.save(model, path)
        return interop.read_layers(path, assume)

    return save_and_read


def load_backend_test_cases():
    for name in ("lstm", "gru", "rnn"):
        importlib.import_module(f"onnx.backend.test.case.node.{name}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type in GATE_COUNTS]


@pytest.mark.parametrize("case", load_backend_test_cases(), ids=lambda case: case.name)
def test_imported_nodes_pass_onnx_backend_tests(case, import_model):
    model = case.model
    ((inputs, outputs),) = case.data_sets
    (node,) = model.graph.node
    values = dict(zip([item.name for item in model.graph.input], inputs, strict=True))
    initializers = [
        numpy_helper.from_array(array, name)
        for name, array in values.items()
        if name in ("W", "R", "B", "P")
    ]
    model.graph.initializer.extend(initializers)
    (layer,) = import_model(model).values()
    state_parts = [values[name] for name in ("initial_h", "initial_c") if name in values]
    state = join_state(state_parts) if state_parts else None
    y, state = layer(values["X"], state, lengths=values.get("sequence_lens"))
    y = y.reshape(*y.shape[:2], layer.config.directions, -1)
    if layer.batch_first:
        layer_outputs = [y, *(part.swapaxes(0, 1) for part in split_state(state))]
    else:
        layer_outputs = [y.swapaxes(1, 2), *split_state(state)]
    requested_outputs = [
        actual for name, actual in zip(node.output, layer_outputs, strict=False) if name
    ]
    for actual, expected in zip(requested_outputs, outputs, strict=True):
        assert_values_close(actual, expected)


def draw_activations(draw, cell, direction_count):
    return [
        draw(*(ONNX_GATE_ACTIVATIONS if cell != "RNN" and index == 0 else ONNX_ACTIVATIONS))
        for _ in range(direction_count)
        for index in range(ACTIVATION_COUNTS[cell])
    ]


@pytest.mark.parametrize("cell", GATE_COUNTS)
@given(data=st.data())
def test_random_nodes_match_onnx_runtime(cell, import_model, data):
    draw = partial(draw_choice, data)
    direction = draw("forward", "reverse", "bidirectional")
    direction_count = 1 + (direction == "bidirectional")
    activations = draw([], draw_activations(draw, cell, direction_count))
    attributes = {
        "direction": direction,
        "activations": [activation[0] for activation in activations],
        "activation_alpha": [activation[1] for activation in activations if len(activation) > 1],
        "activation_beta": [activation[2] for activation in activations if len(activation) > 2],
        "clip": draw(None, 0.9),
        "input_forget": cell == "LSTM" and draw(0, 1),
        "linear_before_reset": cell == "GRU" and draw(0, 1),
    }
    constants = make_weights(cell, direction_count)
    if draw(False, True):
        del constants["B"]
    if cell == "LSTM" and draw(False, True):
        constants["P"] = sample_normal(direction_count, 12)
    state = {
        name: sample_normal(direction_count, 3, 4, seed=ord(name)) / 2
        for name in "hc"[: 1 + (cell == "LSTM")]
    }
    inputs = {"x": sample_normal(5, 3, 3), "lengths": np.array([2, 5, 4], np.int32), **state}
    input_names = [
        "x",
        "W",
        "R",
        "B" * ("B" in constants),
        "lengths",
        *state,
        *{"P"} & set(constants),
    ]
    outputs = ["y", *(f"last_{name}" for name in state)]
    node = helper.make_node(
        cell,
        input_names,
        outputs,
        hidden_size=4,
        **{key: value for key, value in attributes.items() if value},
    )
    model = make_model([node], inputs, outputs, constants)
    expected = run_onnx(model, inputs)
    expected["y"] = np.concatenate(expected["y"].swapaxes(0, 1), axis=2)

    (layer,) = import_model(model).values()
    y, final_state = layer(inputs["x"], join_state(list(state.values())), lengths=inputs["lengths"])
    assert_close(dict(zip(outputs, [y, *split_state(final_state)], strict=True)), expected, 1e-5)


@pytest.mark.parametrize("cell", GATE_COUNTS)
@given(data=st.data())
def test_exported_layers_match_onnx_runtime(cell, data):
    draw = partial(draw_choice, data)
    options = draw({}, {"reverse": True}, {"bidirectional": True}) | {"gate_clip": draw(None, 0.9)}
    options |= {"bias": draw(True, False), "batch_first": draw(False, True)}
    if cell == "LSTM":
        options |= {"peephole": draw(None, "diagonal"), "coupled": draw(False, True)}
    if cell == "GRU":
        options["reset_after"] = draw(False, True)
    activations = draw_activations(draw, cell, draw(1, 1 + ("bidirectional" in options)))
    activations = draw(None, activations, [*activations[:-1], "identity"])
    layer = create_random_layer(cell, 3, 4, draw(1, 2, 3), activations=activations, **options)
    problem = make_problem(layer, draw(4, 6), 3)
    inputs = {"x": problem.x}
    has_state = draw(True, False)
    has_lengths = draw(True, False)
    if has_state:
        inputs |= dict(zip(["h0", "c0"], split_state(problem.state), strict=False))
    else:
        problem.state = None
    if has_lengths:
        inputs["lengths"] = problem.keywords["lengths"] = np.array([2, 0, 4], np.int32)
    model = interop.to_onnx(layer, state=has_state, lengths=has_lengths)
    onnx.checker.check_model(model, full_check=True)
    assert_close(run_onnx(model, inputs), problem.infer(), 1e-5)


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_linear_before_reset_sets_reset_after(linear_before_reset, import_model):
    x = sample_normal(10, 1, 1)
    node = helper.make_node(
        "GRU", ["x", *"WRB"], ["y"], hidden_size=32, linear_before_reset=linear_before_reset
    )
    model = make_model([node], {"x": x}, ["y"], make_weights("GRU", 1, 1, 32))
    layer = import_model(model)["gru"]
    assert_values_close(layer(x)[0], run_onnx(model, {"x": x})["y"][:, 0])
    assert layer.config.reset_after == linear_before_reset


def test_pytorch_gru_is_exported_with_linear_before_reset(tmp_path):
    torch = import_or_skip("torch")
    gru = torch.nn.GRU(1, 32)
    x = sample_normal(10, 1, 1)
    interop.to_onnx(interop.from_torch(gru), tmp_path / "gru.json")
    model = onnx.load(tmp_path / "gru.json", format="protobuf")
    (node,) = (node for node in model.graph.node if node.op_type == "GRU")
    assert helper.get_node_attr_value(node, "linear_before_reset") == 1
    assert_values_close(run_onnx(model, {"x": x})["y"], gru(torch.from_numpy(x))[0])


@pytest.mark.parametrize("cell", GATE_COUNTS)
@pytest.mark.parametrize("name", ["HardSigmoid", "LeakyRelu", "Elu"])
def test_missing_activation_constants_use_onnx_runtime_defaults(cell, name, import_model):
    activations = ["Sigmoid", name, "Tanh"][: ACTIVATION_COUNTS[cell]] if cell != "RNN" else [name]
    node = helper.make_node(cell, ["x", *"WRB"], ["y"], hidden_size=4, activations=activations)
    model = make_gru_model([node], make_weights(cell))
    assert_matches_model(import_model(model)[cell.lower()], model, run_onnx)


@pytest.mark.parametrize(
    "option",
    [
        *[{"proj_size": 2}, {"gates": "io"}, {"cell_clip": 1.0}],
        *[{"layer_norm": True}, {"zoneout": 0.1}, {"peephole": "full"}],
    ],
)
def test_export_rejects_unsupported_option(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        interop.to_onnx(fastlstm.LSTM(3, 4, **option), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_round_trip_preserves_float64(import_model):
    layer = create_random_layer("LSTM", 3, 4, dtype="float64")
    imported = import_model(interop.to_onnx(layer))["lstm_l0"]
    assert (imported.config, imported.params) == (layer.config, layer.params)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_gru_node(dilation=2), "dilation"),
        (make_gru_node(direction="sideways"), "sideways"),
        (make_gru_node(direction="bidirectional"), "W has shape"),
        (make_gru_node(activations=["Sigmoid", "Gelu"]), "Gelu"),
        (make_gru_node(activations=["Sigmoid", "Affine"]), "no value for Affine"),
        (make_gru_node(activations=["Sigmoid"]), "activations has 1"),
        (helper.make_node("GRU", ["x", "x", "R"], ["y"]), "depend on the input 'x'"),
        (helper.make_node("DynamicQuantizeLSTM", ["x"], ["y"], domain="com.microsoft"), "Quantize"),
    ],
)
def test_unsupported_node_is_rejected(node, message, import_model):
    with pytest.raises(ValueError, match=message):
        import_model(make_gru_model([node]))


def test_weights_are_constant_folded(import_model):
    constants = make_weights()
    constants |= {"float16_W": constants.pop("W")[0].T.astype(np.float16), "axes": np.array([0])}
    constants |= {"int8_R": (constants.pop("R") * 50).astype(np.int8), "scale": np.float32(0.02)}
    nodes = [
        helper.make_node("Cast", ["float16_W"], ["float32_W"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", ["float32_W"], ["transposed_W"]),
        helper.make_node("Unsqueeze", ["transposed_W", "axes"], ["W"]),
        helper.make_node("DequantizeLinear", ["int8_R", "scale"], ["R"]),
        make_gru_node(),
    ]
    model = make_gru_model(nodes, constants)
    assert_matches_model(import_model(model)["gru"], model, run_onnx)


def wrap_in_loop(node, inputs=()):
    def declare_tensor(name, element_type=onnx.TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, element_type, None)

    control_inputs = [
        declare_tensor("i", onnx.TensorProto.INT64),
        declare_tensor("condition", onnx.TensorProto.BOOL),
    ]
    body = helper.make_graph(
        [node],
        "body",
        [*control_inputs, *map(declare_tensor, inputs)],
        [control_inputs[1], declare_tensor("step")],
    )
    return helper.make_node("Loop", ["", "", *inputs], ["y"], body=body)


def test_loop_body_uses_outer_weights_unless_shadowed(import_model):
    layers = import_model(make_gru_model([wrap_in_loop(make_gru_node(y="step"))]))
    assert_matches_model(layers["gru"], make_gru_model([make_gru_node()]))
    with pytest.raises(ValueError, match="depend on the input 'R'"):
        import_model(make_gru_model([wrap_in_loop(make_gru_node(y="step"), ["R"])]))


def test_nodes_in_local_functions_are_imported(import_model):
    opsets = [helper.make_opsetid("", 14)]
    function = helper.make_function(
        "local", "Block", ["x", *"WRB"], ["y"], [make_gru_node()], opsets
    )
    call = helper.make_node("Block", ["x", *"WRB"], ["y"], domain="local")
    model = make_gru_model([call], functions=[function])
    (layer,) = import_model(model).values()
    assert_matches_model(layer, model)


@pytest.mark.filterwarnings("ignore")
def test_torch_onnx_export_is_imported(tmp_path):
    torch = import_or_skip("torch")
    lstm = torch.nn.LSTM(3, 4, 2, bidirectional=True)
    x = torch.from_numpy(sample_normal(5, 2, 3))
    torch.onnx.export(lstm, (x,), tmp_path / "lstm.onnx", dynamo=False, do_constant_folding=False)
    first, second = interop.read_layers(tmp_path / "lstm.onnx").values()
    assert_values_close(second(first(x)[0])[0], lstm(x)[0])


def test_duplicate_node_names_get_numeric_suffixes(import_model):
    layers = import_model(
        make_gru_model(
            [make_gru_node(y="a"), make_gru_node(y="b", clip=1.0), make_gru_node(clip=2.0)]
        )
    )
    clips = {name: layer.config.gate_clip for name, layer in layers.items()}
    assert list(clips.items()) == [("gru", None), ("gru_1", 1), ("gru_2", 2)]


def test_nonzero_initial_state_requires_passes_state(import_model):
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Expand", ["learned", "shape"], ["h"]),
        make_gru_node("", "h"),
    ]
    assert import_model(
        make_gru_model(nodes, make_weights() | {"learned": np.zeros((1, 1, 4), np.float32)})
    )
    model = make_gru_model(nodes, make_weights() | {"learned": sample_normal(1, 1, 4)})
    with pytest.raises(ValueError, match=r"initial_h.*passes_state"):
        import_model(model)
    assert list(import_model(model, {"passes_state": True})) == ["gru"]


def test_constant_lengths_require_passes_lengths(import_model):
    model = make_gru_model([make_gru_node("n")], make_weights() | {"n": np.array([2, 5], np.int32)})
    with pytest.raises(ValueError, match=r"sequence_lens.*passes_lengths"):
        import_model(model)
    y = import_model(model, {"passes_lengths": True})["gru"](
        sample_normal(5, 2, 3), lengths=[2, 5]
    )[0]
    assert not y[2:, 0].any()
    assert_values_close(y, run_onnx(model, {"x": sample_normal(5, 2, 3)})["y"][:, 0])


def test_external_data_outside_model_directory_is_rejected(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    path = directory / "model.onnx"
    model = make_gru_model([make_gru_node()])
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    assert_matches_model(interop.read_layers(path)["gru"], make_gru_model([make_gru_node()]))

    (directory / "data").rename(tmp_path / "data")
    (directory / "link").symlink_to(tmp_path / "data")
    for location in ["../data", str(tmp_path / "data"), "link", "absent"]:
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="expected a file in the model's directory"):
            interop.read_layers(path)


@pytest.mark.parametrize("subdirectory", ["", "onnx"])
def test_external_data_is_resolved_in_hugging_face_cache(subdirectory, tmp_path):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    snapshot = tmp_path / "snapshots" / "revision" / subdirectory
    snapshot.mkdir(parents=True)
    path = snapshot / "model.onnx"
    model = make_gru_model([make_gru_node()])
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for name, digest in [("model.onnx", "a1"), ("data", "b2")]:
        (snapshot / name).rename(blobs / digest)
        (snapshot / name).symlink_to(os.path.relpath(blobs / digest, snapshot))
    with path.open("rb") as file:
        for source in (path, file):
            assert_matches_model(
                interop.read_layers(source)["gru"], make_gru_model([make_gru_node()])
            )
    for source in (model, path.read_bytes()):
        with pytest.raises(ValueError, match="Pass the model's path"):
            interop.read_layers(source)

    shutil.copy(blobs / "b2", tmp_path / "outside")
    (snapshot / "link").symlink_to(tmp_path / "outside")
    for location in ["link", os.path.relpath(blobs / "b2", snapshot), str(blobs / "b2")]:
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="expected a file in the model's directory"):
            interop.read_layers(path)


def test_read_layers_accepts_model_proto():
    model = make_gru_model([make_gru_node()])
    assert_matches_model(interop.read_layers(model)["gru"], model)


def test_assume_sets_batch_first_for_time_major_node():
    model = make_gru_model([make_gru_node()])
    x = sample_normal(5, 2, 3)
    layer = interop.read_layers(model, {"batch_first": True})["gru"]
    expected = run_onnx_reference(model, {"x": x})["y"][:, 0]
    assert_values_close(layer(x.swapaxes(0, 1))[0].swapaxes(0, 1), expected)
    with pytest.raises(ValueError, match="unused keys"):
        interop.read_layers(make_gru_model([make_gru_node(layout=1)]), {"batch_first": False})


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_dynamically_quantized_lstm_is_dequantized(
    weight_type, per_channel, bidirectional, tmp_path
):
    quantization = import_or_skip("onnxruntime.quantization")
    layer = create_random_layer("LSTM", 3, 4, bidirectional=bidirectional, peephole="diagonal")
    path = tmp_path / "quantized.onnx"
    quant_type = quantization.QuantType[weight_type]
    interop.to_onnx(layer, tmp_path / "model.onnx")
    # reduce_range keeps ONNX Runtime's accumulators from saturating on CPUs without VNNI.
    quantization.quantize_dynamic(
        tmp_path / "model.onnx",
        path,
        per_channel=per_channel,
        weight_type=quant_type,
        reduce_range=True,
    )
    model = onnx.load(path)
    assert "DynamicQuantizeLSTM" in [node.op_type for node in model.graph.node]
    (imported,) = interop.read_layers(path).values()
    assert imported.config == layer.config
    for name, weight in layer.params.items():
        max_abs = np.abs(weight).max()
        assert np.abs(imported.params[name] - weight).max() <= max_abs / 63
    # ONNX Runtime also quantizes x and h, which is exact for one step on multiples of 1/128.
    x = np.float32([[[0, 255, 7], [3, 1, 2], [9, 0, 4]]]) / 128
    assert_values_close(imported(x)[0], run_onnx(model, {"x": x})["y"])
    x = sample_normal(5, 2, 3)
    assert_values_close(imported(x)[0], run_onnx(model, {"x": x})["y"], 0.02)


def test_dequantization_subtracts_zero_point():
    constants = {
        "W": np.random.default_rng(0).integers(64, 128, (1, 3, 16), np.uint8),
        "R": np.full((1, 4, 16), 7, np.uint8),
        "scale": np.float32([0.02]),
        "W_zero": np.uint8([100]),
        "R_zero": np.uint8([7]),
    }
    names = ["x", "W", "R", *[""] * 5, "scale", "W_zero", "scale", "R_zero"]
    node = helper.make_node(
        "DynamicQuantizeLSTM", names, ["y"], domain="com.microsoft", hidden_size=4
    )
    x = np.float32([[[0, 255, 7]], [[3, 1, 2]]]) / 128
    model = make_model([node], {"x": x}, ["y"], constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    (layer,) = interop.read_layers(model).values()
    assert_values_close(layer(x)[0], run_onnx(model, {"x": x})["y"][:, 0])


def test_constant_beyond_memory_limit_is_rejected(import_model):
    constants = {
        "R": make_weights()["R"],
        "B": make_weights()["B"],
        "shape": np.array([1, 10**6, 10**6]),
    }
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["W"]), make_gru_node()]
    with pytest.raises(ValueError, match="may expand to"):
        import_model(make_gru_model(nodes, constants))


def test_exponential_function_inlining_is_rejected(import_model):
    def make_call_nodes(level):
        return [helper.make_node(f"F{level}", ["x"], [y], domain="local") for y in "ay"]

    functions = [
        helper.make_function("local", f"F{level}", ["x"], ["y"], make_call_nodes(level + 1), [])
        for level in range(40)
    ]
    with pytest.raises(ValueError, match="more than"):
        import_model(make_gru_model(make_call_nodes(0), functions=functions))


def test_export_rejects_keras_options_that_change_y():
    layer = fastlstm.GRU(3, 4, bidirectional=True, seed=0)
    x = sample_normal(5, 2, 3)
    wrapper = interop.KerasRecurrent(layer, dropout=0.5)
    assert_values_close(run_onnx(interop.to_onnx(wrapper), {"x": x})["y"], wrapper(x)[0])
    with pytest.raises(ValueError, match="option zero_output_for_mask=False"):
        interop.to_onnx(wrapper, lengths=True)
    wrapper = interop.KerasRecurrent(layer, zero_output_for_mask=True)
    lengths = np.int32([5, 2])
    y = run_onnx(interop.to_onnx(wrapper, lengths=True), {"x": x, "lengths": lengths})["y"]
    assert_values_close(y, wrapper(x, lengths=lengths)[0])
    for name, value in [("return_sequences", False), ("go_backwards", True), ("merge_mode", "sum")]:
        with pytest.raises(ValueError, match=f"option {name}={value!r}"):
            interop.to_onnx(interop.KerasRecurrent(layer, **{name: value}))


def test_export_type_error_has_hint_for_argument_type():
    torch = import_or_skip("torch")
    keras = import_or_skip("keras")
    layer = fastlstm.GRU(3, 4)
    for source, hint in [
        (torch.nn.GRU(3, 4), "from_torch"),
        (keras.layers.GRU(4), "from_keras"),
        (layer.quantize("int8"), "quantized from"),
        (interop.KerasRecurrent(layer).quantize("int8"), "quantized from"),
        (nn.Sequential(layer), "one recurrent layer"),
        ("model.onnx", r"GRU or RNN\.$"),
    ]:
        with pytest.raises(TypeError, match=hint):
            interop.to_onnx(source)
