"""summary, fused_weights, gates, cells and step_norms."""

import numpy as np
import pytest

import fastlstm
from fastlstm.reference.functions import sigmoid
from tests.support.assertions import assert_allclose, assert_array_equal
from tests.support.problems import create_random_layer, make_problem

# Gates and outputs have magnitude at most 1, and an error of about one epsilon.
FLOAT32_TOLERANCE, FLOAT64_TOLERANCE = (
    {"rtol": 0, "atol": 4 * np.finfo(dtype).eps} for dtype in ("f4", "f8")
)


def test_summary_shows_fused_matrix_shape_and_formula():
    summary = fastlstm.LSTM(200, 128, batch_first=True).summary()
    for expected in ("(batch, steps, 200)", "[328, 512]", "328×512 + 2×512 = 168,960"):
        assert expected in summary


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (fastlstm.LSTM(10, 20), "2,560 (2,480 with"),
        (fastlstm.GRU(10, 20), "1,920"),
        (fastlstm.GRU(10, 20, reset_after=False), "1,920 (1,860 with"),
    ],
    ids=repr,
)
def test_summary_counts_parameters_like_pytorch_and_keras(layer, expected):
    assert f"parameters  {expected}" in layer.summary()


def test_summary_formulas_sum_to_parameter_count():
    layer = fastlstm.LSTM(
        3, 8, 2, bidirectional=True, proj_size=5, peephole="full", layer_norm=True
    )
    formulas = [line.split(" = ")[0] for line in layer.summary().splitlines() if " = " in line]
    total = sum(eval(f.replace("directions", "").replace("×", "*")) for f in formulas)
    assert total == sum(weight.size for weight in layer.params.values())


def test_fused_weights_reproduce_lstm_gates():
    problem = make_problem(create_random_layer("LSTM", 3, 4, dtype="float64"), 1, 2)
    w, b = problem.layer.fused_weights()
    i, f, g, o = np.split(np.concatenate([problem.x, problem.state[0]], 2) @ w + b, 4, axis=2)
    gates = problem.layer.forward(problem.x, problem.state)[2].gates()
    assert_allclose(
        list(gates.values()), [sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)], **FLOAT64_TOLERANCE
    )


def test_fused_weights_separate_gru_candidate_preactivations():
    problem = make_problem(create_random_layer("GRU", 3, 4, dtype="float64"), 1, 2)
    w, b = problem.layer.fused_weights()
    r, z, from_x, from_h = np.split(
        np.concatenate([problem.x, problem.state], 2) @ w + b, 4, axis=2
    )
    expected = [sigmoid(r), sigmoid(z), np.tanh(from_x + sigmoid(r) * from_h)]
    gates = problem.layer.forward(problem.x, problem.state)[2].gates()
    assert_allclose([gates[letter] for letter in "rzn"], expected, **FLOAT64_TOLERANCE)


@pytest.mark.parametrize("options", [{}, {"gates": "i"}, {"coupled": True, "peephole": "full"}])
def test_gates_and_cells_satisfy_equations_and_can_resume_sequence(isa, options):
    layer = create_random_layer("LSTM", 3, 21, **options)
    x = make_problem(layer, 8, 3).x
    y, _, tape = layer.forward(x)
    gates = tape.gates()
    c = tape.cells()
    i, f, g, o = (gates[letter] for letter in "ifgo")
    assert_allclose(c[1:], f[1:] * c[:-1] + i[1:] * g[1:], **FLOAT32_TOLERANCE)
    assert_allclose(y, o * np.tanh(c), **FLOAT32_TOLERANCE)
    assert_array_equal(layer(x[4:], (y[3:4], c[3:4]))[0], y[4:])


def test_gates_and_cells_have_layout_of_y():
    layer = create_random_layer("LSTM", 3, 5, 2, bidirectional=True, batch_first=True, gates="fo")
    problem = make_problem(layer, 6, 4, ["lengths", "mask"])
    y, _, tape = layer.forward(problem.x, **problem.keywords)
    assert_allclose(y, tape.gates(1)["o"] * np.tanh(tape.cells(-1)), **FLOAT32_TOLERANCE)
    assert_array_equal(tape.gates(0)["i"], y != 0)
    with pytest.raises(ValueError, match="layer is 2"):
        tape.gates(2)


@pytest.mark.parametrize("weight", [0.9, 1.05])
def test_step_norms_show_vanishing_and_exploding_gradients(weight):
    rnn = fastlstm.RNN(1, 1, bias=False, activations=["identity"])
    rnn.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[weight]]})
    tape = rnn.forward(np.zeros((700, 1)), return_sequences=False)[2]
    norms = rnn.backward(tape, [1]).step_norms
    assert_allclose(norms, [weight ** np.arange(700)[::-1]], rtol=1e-4)
