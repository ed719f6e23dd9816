"""The float32 error is at most twice PyTorch's, and NaN propagates to the output."""

import numpy as np
import pytest

import fastlstm
from fastlstm import reference
from fastlstm._core.activation_names import DEFAULT_CONSTANTS
from tests.support.assertions import assert_allclose, assert_array_equal
from tests.support.frameworks import import_or_skip
from tests.support.problems import create_random_layer, make_problem


def create_activation_layer(activation, dtype):
    layer = fastlstm.RNN(1, 1, bias=False, activations=[activation], dtype=dtype)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0]]})
    return layer


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "elu", "softsign", "softplus"])
def test_activations_have_small_relative_error(isa, activation, dtype):
    magnitudes = np.geomspace(1e-30, 8, 20_000)
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype).reshape(1, -1, 1)
    layer = create_activation_layer(activation, dtype)
    tolerance = 8 * np.finfo(dtype).eps
    assert_allclose(layer(x)[0], reference.run(layer, x)[0], rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sigmoid_and_tanh_saturate_exactly(isa, dtype):
    x = np.array([-np.inf, -1e30, -1000, 1000, 1e30, np.inf]).reshape(1, -1, 1)
    assert create_activation_layer("sigmoid", dtype)(x)[0].ravel().tolist() == [0, 0, 0, 1, 1, 1]
    assert create_activation_layer("tanh", dtype)(x)[0].ravel().tolist() == [-1, -1, -1, 1, 1, 1]


@pytest.mark.parametrize("activation", DEFAULT_CONSTANTS)
def test_activations_and_clips_propagate_nan(isa, activation):
    layer = fastlstm.LSTM(1, 1, activations=[activation] * 3, gate_clip=1, cell_clip=1)
    assert np.isnan(layer([[np.nan]])[0]).all()
    assert np.isnan(create_activation_layer(activation, "float32")([[np.nan]])[0]).all()


@pytest.mark.parametrize(
    ("cell", "batch_size", "step_count", "input_size", "hidden_size", "scale"),
    [
        ("LSTM", 64, 20, 200, 128, 1),
        ("LSTM", 4, 10, 1024, 1024, 1),
        ("LSTM", 32, 300, 8, 32, 1),
        ("LSTM", 8, 20, 32, 32, 1e-5),
        ("GRU", 16, 30, 64, 128, 1),
        ("RNN", 16, 30, 64, 128, 1e-5),
    ],
)
@pytest.mark.parametrize("bias_offset", [0, 3], ids=["centred", "saturated"])
@pytest.mark.slow
def test_float32_error_is_at_most_twice_pytorchs(
    isa, cell, batch_size, step_count, input_size, hidden_size, scale, bias_offset
):
    torch = import_or_skip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, cell)(input_size, hidden_size, bias=scale == 1)
    if module.bias:
        module.bias_ih_l0.data += bias_offset
    layer = getattr(fastlstm, cell)(input_size, hidden_size, bias=module.bias)
    layer.load_state_dict(dict(module.named_parameters()))
    problem = make_problem(layer, step_count, batch_size)
    problem.x = problem.x * scale
    problem.state = None
    problem.dstate = None

    x = torch.tensor(problem.x, requires_grad=True)
    y = module(x)[0]
    y.backward(torch.tensor(problem.dy))
    pytorch_results = {
        "y": y.detach(),
        "dx": x.grad,
        **{n: p.grad for n, p in module.named_parameters()},
    }
    actual = problem.train()
    expected = problem.train_with_reference()
    for name, tensor in pytorch_results.items():
        errors = [np.linalg.norm(a - expected[name]) for a in (actual[name], tensor.numpy())]
        assert errors[0] <= 2 * errors[1], name


@pytest.mark.parametrize("options", [{}, {"layer_norm": True, "proj_size": 3}])
def test_nan_input_affects_only_its_sequence(isa, options):
    problem = make_problem(create_random_layer("LSTM", 5, 7, 2, **options), 6, 4)
    baseline = problem.train()
    problem.x[2, 1, 3] = np.nan
    corrupted = problem.train()
    assert np.isnan(corrupted["y"][2:, 1]).all()
    assert_array_equal(corrupted["y"][:2], baseline["y"][:2])
    for name in ("y", "h", "c", "dx", "dh", "dc"):
        assert_array_equal(corrupted[name][:, [0, 2, 3]], baseline[name][:, [0, 2, 3]])
