"""Outputs and gradients have the strides of torch.nn, on every backend."""

import pytest
import torch
from torch import nn

import fastlstm.torch
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    compute_loss,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
    force_fallback,
    wrap_compiled,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def wrap_eager(module, x):
    return module


def wrap_aten(module, x):
    return force_fallback(module)


def wrap_forward_ad(module, x):
    def run_forward(x):
        with torch.autograd.forward_ad.dual_level():
            return module(x)

    return run_forward


def wrap_exported(module, x):
    return torch.export.export(module, (x.detach(),)).module()


def get_strides(outputs):
    return [leaf.stride() for leaf in flatten_tensors(outputs)]


@pytest.mark.parametrize("wrap", [wrap_eager, wrap_aten, wrap_forward_ad])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 7, 4), (7, 4)])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in LAYER_KINDS),
        *((kind, {"bidirectional": True, "num_layers": 2}) for kind in LAYER_KINDS),
        ("LSTM", {"proj_size": 2}),
    ],
)
def test_strides_match_torch_nn(wrap, dtype, shape, batch_first, kind, options):
    fastlstm_module, pytorch_module = create_module_pair(
        kind, 4, 5, batch_first=batch_first, dtype=dtype, **options
    )
    x = create_random_tensor(*shape, dtype=dtype)
    call = wrap(fastlstm_module, x)
    with torch.no_grad():
        assert get_strides(call(x)) == get_strides(pytorch_module(x))
    actual = call(x)
    expected = pytorch_module(x)
    assert get_strides(actual) == get_strides(expected)
    gradients = [torch.autograd.grad(compute_loss(outputs), x) for outputs in (actual, expected)]
    assert get_strides(gradients[0]) == get_strides(gradients[1])


@pytest.mark.parametrize(
    "wrap", [wrap_eager, wrap_aten, wrap_forward_ad, wrap_compiled, wrap_exported]
)
@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_seeded_dropout_in_place_operations_and_detach_match_torch_nn(wrap, kind):
    def apply_operations(call):
        outputs = flatten_tensors(call(x))
        torch.manual_seed(1)
        dropped = [nn.functional.dropout(output) for output in outputs]
        # The cells of torch.nn save their outputs for the backward pass.
        modified_outputs = outputs if kind in CELL_KINDS else [output.mul_(2) for output in outputs]
        (dx,) = torch.autograd.grad(compute_loss([dropped, modified_outputs]), x)
        with torch.no_grad():
            dropped += [output.relu_() for output in flatten_tensors(call(x))]
        return get_strides(outputs), dropped, dx

    fastlstm_module, pytorch_module = create_module_pair(
        kind, 4, 5, **({} if kind in CELL_KINDS else {"batch_first": True})
    )
    x = create_random_tensor(3, 4) if kind in CELL_KINDS else create_random_tensor(3, 7, 4)
    call = wrap(fastlstm_module, x)
    assert_tensors_close(apply_operations(call), apply_operations(pytorch_module))

    if wrap is not wrap_forward_ad:
        outputs = zip(flatten_tensors(call(x)), flatten_tensors(pytorch_module(x)), strict=True)
        for actual, expected in outputs:
            if not expected._is_view():
                assert not actual.detach_().requires_grad


@pytest.mark.parametrize("wrap", [lambda module: module, force_fallback])
@pytest.mark.parametrize("keywords", [{"lengths": [7, 0, 2]}, {"mask": torch.ones(3, 7)}])
def test_output_is_time_major_with_lengths_or_mask(wrap, keywords):
    y, _ = wrap(fastlstm.torch.GRU(4, 5, batch_first=True))(torch.ones(3, 7, 4), **keywords)
    assert y.transpose(0, 1).is_contiguous()


def test_batch_first_inference_does_not_copy():
    lstm = fastlstm.torch.LSTM(4, 6, batch_first=True)
    x = torch.randn(5, 3, 4)
    with torch.profiler.profile() as profile, torch.no_grad():
        lstm(x)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
