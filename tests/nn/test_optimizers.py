"""The optimizers' updates and gradient clipping."""

import numpy as np
import pytest

from fastlstm import nn
from tests.support.assertions import assert_allclose
from tests.support.frameworks import import_or_skip


@pytest.mark.parametrize(
    ("optimizer_class", "torch_class_name", "options"),
    [
        (nn.SGD, "SGD", {}),
        (nn.SGD, "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (nn.Adam, "Adam", {}),
        (nn.Adam, "AdamW", {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_optimizers_and_clipping_match_pytorch(
    isa, optimizer_class, torch_class_name, options, dtype
):
    torch = import_or_skip("torch")
    rng = np.random.default_rng(0)
    layer = nn.Linear(301, 173, dtype=dtype, seed=0)
    torch_params = {name: torch.tensor(array) for name, array in layer.state_dict().items()}
    optimizer = optimizer_class(layer, 0.01, **options)
    torch_optimizer = getattr(torch.optim, torch_class_name)(torch_params.values(), 0.01, **options)
    for scale in (1, 0.01, 5, 0.02, 1):
        grads = {
            name: scale * rng.normal(size=tensor.shape).astype(dtype)
            for name, tensor in torch_params.items()
        }
        for name, torch_param in torch_params.items():
            torch_param.grad = torch.tensor(grads[name])
        norm = torch.nn.utils.clip_grad_norm_(torch_params.values(), 100).item()
        assert nn.clip_grad_norm(grads, 100) == pytest.approx(norm, rel=1e-5)
        optimizer.step(grads)
        torch_optimizer.step()
    for name, torch_param in torch_params.items():
        assert layer.params[name].dtype == dtype
        assert_allclose(
            layer.params[name], torch_param, rtol=0, atol=1e-6 if dtype == "float32" else 1e-9
        )


def test_clipping_scales_gradient_whose_square_overflows():
    grads = {"w": np.array([3e30, 4e30], np.float32)}
    assert nn.clip_grad_norm(grads, 1) == pytest.approx(5e30)
    assert_allclose(grads["w"], [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Adam(nn.Linear(1, 1)).step({"other": [1]}), "grads has the key 'other'"),
        (lambda: nn.SGD(nn.Linear(1, 1), lr=-1), "lr is -1"),
    ],
)
def test_invalid_argument_is_named_in_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
