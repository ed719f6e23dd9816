"""The losses and their gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlstm import nn
from tests.support.assertions import assert_allclose
from tests.support.frameworks import import_or_skip


@settings(max_examples=14)
@given(st.integers(1, 70), st.sampled_from([1, 30, 1e4]), st.sampled_from([np.float32, np.float64]))
@pytest.mark.slow
def test_cross_entropy_matches_pytorch(isa, class_count, scale, dtype):
    torch = import_or_skip("torch")
    rng = np.random.default_rng(0)
    logits = (scale * rng.normal(size=(6, 50, class_count))).astype(dtype)
    targets = rng.integers(-1, class_count, (6, 50))
    weights = rng.random(6)
    torch_logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    torch_losses = torch.nn.functional.cross_entropy(
        torch_logits.transpose(1, 2), torch.tensor(targets), ignore_index=-1, reduction="none"
    )
    target_weights = torch.tensor(weights[:, None] * (targets >= 0))
    expected = (torch_losses * target_weights).sum() / target_weights.sum()
    expected.backward()

    logits[targets < 0] = np.nan
    loss, gradient = nn.cross_entropy(logits, targets, weights)
    epsilon = float(np.finfo(dtype).eps)
    assert loss == pytest.approx(expected.item(), rel=10 * epsilon)
    assert_allclose(gradient, torch_logits.grad, atol=0.1 * epsilon, rtol=0)


def test_cross_entropy_propagates_nan_and_accepts_negative_infinity(isa):
    assert np.isnan(nn.cross_entropy([[np.nan, 1, 2]], [1])[0])
    loss, gradient = nn.cross_entropy([[-np.inf, 1, 1]], [1])
    assert loss == pytest.approx(np.log(2))
    assert_allclose(gradient, [[0, -0.5, 0.5]], atol=1e-7)


def test_squared_error_ignores_missing_and_zero_weight_targets():
    loss, gradient = nn.squared_error([1.0, 5, np.nan, 2], [0, np.nan, 1, 5], [1, 9, 0, 3])
    assert loss == pytest.approx((1 * 1 + 3 * 9) / 4)
    assert_allclose(gradient, [2 / 4, 0, 0, -18 / 4])


def test_losses_without_any_target_are_zero():
    for loss, gradient in nn.squared_error([1], [np.nan]), nn.cross_entropy([[1, 2]], [np.nan]):
        assert loss == 0
        assert not gradient.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.cross_entropy(np.ones((2, 3)), [0, 3]), "targets holds 3"),
        (lambda: nn.cross_entropy(np.ones((2, 3)), np.eye(2, 3)), "one class index"),
        (lambda: nn.squared_error(np.ones((2, 1)), np.ones(2)), r"targets has shape \(2,\)"),
        (lambda: nn.squared_error([1], [1], [-1]), "weights holds -1"),
    ],
)
def test_invalid_argument_is_named_in_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
