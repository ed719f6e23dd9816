"""Under autocast, ill-conditioned inputs for int16 give the results of PyTorch in float32."""

import pytest
import torch

from tests.support.torch_modules import LAYER_KINDS, create_module_pair, force_fallback

WIDTH = 128  # Large enough for the engine to quantize every GEMM


def compute_output_and_input_gradient(call, x):
    x = x.clone().requires_grad_()
    y = call(x)[0]
    return y, *torch.autograd.grad(y.square().sum(), x)


def assert_matches_pytorch(module, pytorch_module, x):
    actual = compute_output_and_input_gradient(torch.autocast("cpu")(module), x)
    expected = compute_output_and_input_gradient(force_fallback(pytorch_module), x)
    for result, tensor in zip(actual, expected, strict=True):
        assert (result - tensor).norm() < 5e-4 * tensor.norm()


@pytest.mark.parametrize("kind", LAYER_KINDS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_infinite_input_saturates_gates(kind, value):
    modules = create_module_pair(kind, WIDTH, WIDTH, 2, dtype=torch.float32)
    x = torch.randn(20, 4, WIDTH)
    x[2, 1, 7] = value
    assert_matches_pytorch(*modules, x)


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_gradient_is_accurate_with_offset_cancelled_by_bias(kind):
    modules = create_module_pair(kind, WIDTH, WIDTH, dtype=torch.float32)
    x = torch.randn(20, 4, WIDTH)
    x[..., 0] += 2000
    with torch.no_grad():
        for module in modules:
            module.bias_ih_l0 -= 2000 * module.weight_ih_l0[:, 0]
    assert_matches_pytorch(*modules, x)
