"""The cell options of the reference implementation against single nodes in ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.interop.checks import ONNX_ACTIVATIONS, ONNX_GATE_ACTIVATIONS, run_onnx
from tests.support.assertions import assert_close
from tests.support.frameworks import import_or_skip
from tests.support.problems import create_random_layer, make_problem, split_state
from tests.support.strategies import ACTIVATION_COUNTS

ONNX_GATE_ORDERS = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}


def reorder_gates(array, source_order, target_order):
    gates = dict(zip(source_order, np.split(array, len(source_order)), strict=True))
    return np.concatenate(
        [gates.get(letter, 0 * gates[source_order[0]]) for letter in target_order]
    )


def run_node(problem, activations):
    layer = problem.layer
    config = problem.layer.config
    suffixes = [suffix for _, _, suffix in config.iter_sublayers()]

    def stack_directions(
        name, source_order=config.gate_order, target_order=ONNX_GATE_ORDERS[config.cell]
    ):
        return np.stack(
            [
                reorder_gates(layer.params[name + suffix], source_order, target_order)
                for suffix in suffixes
            ]
        )

    inputs = {
        "X": problem.x,
        "W": stack_directions("weight_ih"),
        "R": stack_directions("weight_hh"),
        "B": np.hstack([stack_directions("bias_ih"), stack_directions("bias_hh")]),
        "lengths": problem.keywords["lengths"].astype(np.int32),
        **dict(zip(["h0", "c0"], split_state(problem.state), strict=False)),
    }
    if config.peephole:
        inputs["P"] = stack_directions("weight_ch", config.gate_order.replace("g", ""), "iof")
    attributes = {
        "hidden_size": config.hidden_size,
        "direction": "bidirectional" if config.bidirectional else config.reverse * "reverse",
        "activations": [a[0] for a in activations],
        "activation_alpha": [a[1] for a in activations if len(a) > 1],
        "activation_beta": [a[2] for a in activations if len(a) > 2],
        "clip": config.gate_clip,
        "input_forget": int(config.coupled),
        "linear_before_reset": int(config.cell == "GRU" and config.reset_after),
    }
    outputs = list("yhc"[: 1 + len(config.state_widths)])
    onnx = import_or_skip("onnx")
    helper = onnx.helper
    node = helper.make_node(
        config.cell, inputs, outputs, **{k: v for k, v in attributes.items() if v}
    )
    graph = helper.make_graph(
        [node],
        "node",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in inputs.items()
        ],
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    results = run_onnx(model, inputs)
    return results | {"y": np.concatenate(results["y"].swapaxes(0, 1), axis=2)}


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@given(data=st.data())
def test_options_match_onnx_runtime(cell, data):
    def draw_choice(*values):
        return data.draw(st.sampled_from(values))

    options = draw_choice({}, {"reverse": True}, {"bidirectional": True}) | {
        "gate_clip": draw_choice(None, 0.9)
    }
    if cell == "LSTM":
        options |= {"peephole": draw_choice(None, "diagonal"), "coupled": draw_choice(False, True)}
    if cell == "GRU":
        options["reset_after"] = draw_choice(False, True)
    activations = [
        draw_choice(
            *(
                ONNX_GATE_ACTIVATIONS
                if cell != "RNN" and activation_index == 0
                else ONNX_ACTIVATIONS
            )
        )
        for _ in range(2 if "bidirectional" in options else 1)
        for activation_index in range(ACTIVATION_COUNTS[cell])
    ]
    problem = make_problem(
        create_random_layer(cell, 3, 6, activations=activations, **options), 5, 3
    )
    problem.keywords["lengths"] = np.array([2, 5, 4])
    assert_close(problem.infer_with_reference(), run_node(problem, activations), 4e-6)
