"""Higher-order derivatives, torch.func, checkpointing and autocast."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import fastlstm.torch
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_loss,
    compute_results,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
)


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_first_and_second_derivatives_match_finite_differences(kind):
    options = {"dropout": 0.3, "recurrent_dropout": 0.3, "zoneout": 0.3, "bidirectional": True}
    module = getattr(fastlstm.torch, kind)(2, 3, 2, dtype=torch.float64, **options)

    def run_forward(x, weight):
        torch.manual_seed(3)
        outputs = functional_call(module, {"weight_hh_l0": weight}, x, {"lengths": [3, 2]})
        return tuple(flatten_tensors(outputs))

    inputs = (create_random_tensor(3, 2, 2), create_random_tensor(*module.weight_hh_l0.shape))
    assert torch.autograd.gradcheck(run_forward, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run_forward, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", [*LAYER_KINDS, *CELL_KINDS, "packed"])
def test_gradient_penalty_over_chained_calls_matches_torch_nn(kind):
    def compute_penalty_gradients(module):
        layer_input = pack_sequence([x[:2], x], enforce_sorted=False) if kind == "packed" else x
        first = module(layer_input)
        second = module(layer_input, first if kind in CELL_KINDS else first[1])
        differentiable_inputs = [x, *module.parameters()]
        with torch.autograd.graph.save_on_cpu():
            gradients = torch.autograd.grad(
                compute_loss(second), differentiable_inputs, create_graph=True
            )
        return torch.autograd.grad(
            sum(gradient.square().sum() for gradient in gradients), differentiable_inputs
        )

    fastlstm_module, pytorch_module = create_module_pair("LSTM" if kind == "packed" else kind, 3, 4)
    x = create_random_tensor(5, 3)
    assert_tensors_close(
        compute_penalty_gradients(fastlstm_module), compute_penalty_gradients(pytorch_module)
    )


def test_retain_graph_allows_second_backward_and_tape_is_then_freed():
    lstm = fastlstm.torch.LSTM(3, 4)
    x = torch.randn(5, 2, 3)
    saved = []

    def pack_tensor(tensor):
        saved.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
        loss = compute_loss(lstm(x))
    loss.backward(retain_graph=True)
    loss.backward()
    assert_tensors_equal(lstm.weight_hh_l0.grad, 2 * compute_results(lstm, x)[4])
    assert saved
    assert all(reference() is None for reference in saved)


def test_backward_allows_mutated_outputs_and_masks_but_not_weights():
    fastlstm_module, pytorch_module = create_module_pair("GRU", 3, 4)
    x = create_random_tensor(5, 2, 3)
    mask = torch.ones(5, 2, dtype=torch.bool)
    y = fastlstm_module(x, mask=mask)[0].relu_()
    mask.zero_()
    expected = torch.autograd.grad(pytorch_module(x)[0].relu().sum(), x)
    assert_tensors_close(torch.autograd.grad(y.sum(), x, retain_graph=True), expected)
    torch.nn.init.zeros_(fastlstm_module.weight_hh_l0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_with_frozen_weights_and_unused_outputs_match_torch_nn():
    fastlstm_module, pytorch_module = create_module_pair("LSTM", 3, 4)
    x = create_random_tensor(5, 2, 3)
    for module in (fastlstm_module, pytorch_module):
        module.weight_ih_l0.requires_grad_(False)
        module(x.detach())[1][1].sum().backward()
    assert_tensors_close(
        [p.grad for p in fastlstm_module.parameters()],
        [p.grad for p in pytorch_module.parameters()],
    )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reproduces_dropout_masks(use_reentrant):
    gru = fastlstm.torch.GRU(3, 4, 2, dropout=0.5, dtype=torch.float64)
    gradients = []
    for call in (gru, lambda x: checkpoint(gru, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        x = create_random_tensor(5, 2, 3)
        compute_loss(call(x)).backward()
        gradients.append(x.grad)
    assert_tensors_equal(*gradients)


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_vmap_and_per_sample_gradients_match_loop(kind):
    fastlstm_module, pytorch_module = create_module_pair(kind, 10, 2)
    x = create_random_tensor(4, 5, 10).detach()
    stacked = [
        torch.stack(part)
        for part in zip(*(flatten_tensors(pytorch_module(sample)) for sample in x), strict=True)
    ]
    assert_tensors_close(flatten_tensors(vmap(fastlstm_module)(x)), stacked)

    def compute_sample_loss(weights, sample):
        return compute_loss(functional_call(fastlstm_module, weights, sample))

    actual = vmap(grad(compute_sample_loss), (None, 0))(dict(fastlstm_module.named_parameters()), x)
    for index, sample in enumerate(x):
        assert_tensors_close(
            [gradient[index] for gradient in actual.values()],
            compute_results(pytorch_module, sample)[-4:],
        )


def test_vmap_over_ensemble_and_resets_matches_loop():
    members = [fastlstm.torch.LSTM(3, 4, dtype=torch.float64) for _ in range(3)]
    weights, _ = torch.func.stack_module_state(members)
    x = create_random_tensor(5, 2, 3)
    resets = torch.rand(3, 5, 2) < 0.3

    def run_forward(member_weights, reset):
        return functional_call(
            members[0], member_weights, x, {"reset": reset, "lengths": torch.tensor([5, 3])}
        )

    expected = [m(x, reset=r, lengths=[5, 3])[0] for m, r in zip(members, resets, strict=True)]
    assert_tensors_close(vmap(run_forward)(weights, resets)[0], torch.stack(expected))


def test_lengths_are_validated_under_transform():
    gru = fastlstm.torch.GRU(3, 4)
    lengths = torch.tensor([6, 1])
    with pytest.raises(ValueError, match="lengths holds 6"):
        grad(lambda x: gru(x, lengths=lengths)[0].sum())(torch.zeros(5, 2, 3))


def test_vmap_respects_randomness_argument():
    gru = fastlstm.torch.GRU(3, 16, zoneout=0.5)
    x = torch.randn(5, 3).expand(2, 5, 3)
    assert torch.equal(*vmap(gru, randomness="same")(x)[0])
    assert not torch.equal(*vmap(gru, randomness="different")(x)[0])


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_forward_mode_matches_finite_differences(kind):
    module = getattr(fastlstm.torch, kind)(3, 4, dtype=torch.float64)
    x, tangent = create_random_tensor(2, 5, 3).detach()

    def run_forward(x):
        return flatten_tensors(module(x))[0]

    expected = (run_forward(x + 1e-6 * tangent) - run_forward(x - 1e-6 * tangent)) / 2e-6
    assert_tensors_close(jvp(run_forward, (x,), (tangent,))[1], expected, 1e-8)
    with forward_ad.dual_level():
        dual = run_forward(forward_ad.make_dual(x, tangent))
        assert_tensors_close(forward_ad.unpack_dual(dual).tangent, expected, 1e-8)


def test_vmap_over_backward_matches_loop():
    fastlstm_module, pytorch_module = create_module_pair("LSTM", 3, 4)
    x = create_random_tensor(5, 3)
    dy = create_random_tensor(2, 5, 4)
    y = fastlstm_module(x)[0]
    expected = torch.stack([torch.autograd.grad(pytorch_module(x)[0], x, d)[0] for d in dy])
    assert_tensors_close(
        vmap(lambda d: torch.autograd.grad(y, x, d, retain_graph=True)[0])(dy), expected
    )


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_autocast_preserves_weight_dtype(kind):
    input_projection = torch.nn.Linear(3, 8)
    module = getattr(fastlstm.torch, kind)(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        x = input_projection(torch.randn(5, 3))
        actual = compute_results(module, x)
        transformed = flatten_tensors(vmap(module)(x[None]))[0][0]
    assert x.dtype == torch.bfloat16
    assert_tensors_equal(actual, compute_results(module, x, call=lambda x: module(x.float())))
    assert_tensors_close(transformed, actual[0], 1e-6)
