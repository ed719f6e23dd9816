"""Cell options, lengths, masks and resets on each backend, against the NumPy layers."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from torch.nn.utils.rnn import pack_sequence

import fastlstm.torch
from fastlstm import reference
from fastlstm.torch._backends.native import draw_seed
from tests.support import assertions, strategies
from tests.support.platforms import force_thread_count
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_results,
    convert_to_module,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
    force_fallback,
    returns_sequences,
    train_module,
)


def train_with_next_seed(problem, forward, backward):
    """Trains with the seed that the next module call will draw."""
    with torch.random.fork_rng(devices=[]):
        seeded_forward = partial(forward, seed=int(draw_seed()))
    actual = problem.train(lambda *arguments, seed, **k: seeded_forward(*arguments, **k), backward)
    del actual["step_norms"]
    return actual


def train_with_reference(problem):
    return train_with_next_seed(
        problem, partial(reference.forward, problem.layer), reference.backward
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_modules_are_bitwise_identical_to_numpy_layers(isa, dtype):
    # The sizes cover unpacked weights for one step and for a short chunk, and packed weights.
    strategy = layers(widths=(1, 7, 21, 50, 131), dtype=dtype)

    @settings(max_examples=20)
    @given(
        strategies.problems(strategy, (None, 0, 1, 5, 53), (0, 1, 1, 4, 11)).filter(
            returns_sequences
        )
    )
    def assert_matches_numpy_layer(problem):
        layer = problem.layer
        module = convert_to_module(layer)
        state = torch.get_rng_state()
        expected_training = train_with_next_seed(problem, layer.forward, layer.backward)
        expected_inference = problem.infer()
        for thread_count in (1, 3):
            force_thread_count(thread_count)
            torch.set_rng_state(state)
            assertions.assert_bitwise_equal(
                train_module(problem, module.train()), expected_training
            )
            actual = train_module(problem, module.eval())
            outputs = {name: actual[name] for name in expected_inference}
            assertions.assert_bitwise_equal(outputs, expected_inference)

    assert_matches_numpy_layer()


@settings(max_examples=120)
@given(strategies.problems(layers(widths=(1, 3, 7))).filter(returns_sequences))
def test_differentiable_backward_reproduces_random_masks(problem):
    module = convert_to_module(problem.layer)
    expected = train_with_reference(problem)
    actual = train_module(problem, module, create_graph=True)
    assertions.assert_close(actual, expected, 1e-10)


@settings(max_examples=80)
@given(
    strategies.problems(layers(widths=(1, 3, 7)), step_counts=(1, 2, 5)).filter(returns_sequences)
)
def test_fallback_matches_engine_in_eval_mode(problem):
    module = convert_to_module(problem.layer).eval()
    actual = train_module(problem, module, force_fallback(module))
    assertions.assert_close(actual, train_module(problem, module), 1e-10)
    expected = problem.infer_with_reference()
    assertions.assert_close({name: actual[name] for name in expected}, expected, 1e-10)


@pytest.mark.parametrize("kind", LAYER_KINDS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch_size", [None, 6])
@pytest.mark.parametrize("extras", [(), ("lengths",)])
def test_aten_operators_match_reference(kind, batch_first, batch_size, extras):
    layer = create_random_layer(
        kind, 3, 5, 2, bidirectional=True, batch_first=batch_first, dtype="float64"
    )
    problem = make_problem(layer, 4, batch_size, extras)
    module = convert_to_module(layer)
    assertions.assert_close(
        train_module(problem, module, force_fallback(module)), train_with_reference(problem), 1e-11
    )


@pytest.mark.parametrize("options", [{}, {"layer_norm": True}])
def test_fallback_matches_engine_on_packed_input(options):
    lstm = fastlstm.torch.LSTM(3, 5, batch_first=True, bidirectional=True, **options).double()
    x = pack_sequence([create_random_tensor(n, 3) for n in (2, 5, 1, 4)], enforce_sorted=False)
    state = (create_random_tensor(2, 4, 5), create_random_tensor(2, 4, 5))
    assert_tensors_close(
        compute_results(lstm, x, state, call=force_fallback(lstm)), compute_results(lstm, x, state)
    )


@pytest.mark.parametrize("wrap", [lambda module: module, force_fallback])
@pytest.mark.parametrize("options", [{}, {"layer_norm": True}])
def test_padding_is_never_read(wrap, options):
    gru = fastlstm.torch.GRU(3, 5, dtype=torch.float64, **options)
    lengths = [0, 4, 2]
    padding = (torch.arange(4)[:, None] >= torch.tensor(lengths))[..., None]
    x = create_random_tensor(4, 3, 3).detach()
    zeros, nans = (x.masked_fill(padding, v).requires_grad_() for v in (0, torch.nan))
    call = partial(wrap(gru), lengths=lengths)
    assert_tensors_equal(
        compute_results(gru, nans, call=call), compute_results(gru, zeros, call=call)
    )


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_reset_splits_sequence_into_independent_segments(kind):
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 5)
    x = create_random_tensor(6, 2, 3)
    reset = torch.zeros(6, 2)
    reset[3, 0] = 1
    y, _ = fastlstm_module(x, reset=reset)
    assert_tensors_close(
        y[:, 0], torch.cat([pytorch_module(x[:3, 0])[0], pytorch_module(x[3:, 0])[0]])
    )
    assert_tensors_equal(y[:, 1], fastlstm_module(x)[0][:, 1])
    (dx,) = torch.autograd.grad(y[3:, 0].sum(), x)
    assert not dx[:3].any()
    assert dx[3:, 0].all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in LAYER_KINDS),
        ("LSTM", {"layer_norm": True, "proj_size": 20, "peephole": "full", "zoneout": 0.1}),
        ("GRU", {"reset_after": False}),
        ("RNN", {"nonlinearity": "sigmoid"}),
    ],
)
def test_stepwise_rollout_equals_batched_call(isa, kind, options):
    layer = getattr(fastlstm.torch, kind)(37, 150, **options).eval()
    cell = getattr(fastlstm.torch, kind + "Cell")(37, 150, **options).eval()
    cell.load_state_dict({k.removesuffix("_l0"): w for k, w in layer.state_dict().items()})
    x = torch.randn(30, 5, 37)
    is_episode_start = torch.rand(30, 5) < 0.2
    layer_outputs = []
    cell_outputs = []
    layer_state = None
    cell_state = None
    with torch.no_grad():
        for t in range(30):
            y, layer_state = layer(x[t, None], layer_state, reset=is_episode_start[t, None])
            cell_state = cell(x[t], cell_state, reset=is_episode_start[t])
            layer_outputs.append(y[0])
            cell_outputs.append(flatten_tensors(cell_state)[0])
    batched_output, state = layer(x, reset=is_episode_start)
    assert batched_output.requires_grad
    assert_tensors_equal(
        [torch.stack(layer_outputs), torch.stack(cell_outputs)], [batched_output, batched_output]
    )
    assert_tensors_equal(layer_state, state)


@pytest.mark.parametrize("kind", CELL_KINDS)
@pytest.mark.parametrize("wrap", [lambda module: module, force_fallback])
def test_masked_cell_input_preserves_state(kind, wrap):
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 5)
    x = create_random_tensor(2, 3)
    state = pytorch_module(x)
    actual = flatten_tensors(wrap(fastlstm_module)(x, state, mask=[False, True]))
    assert_tensors_equal([part[0] for part in actual], [part[0] for part in flatten_tensors(state)])
    assert_tensors_close(
        [part[1] for part in actual],
        [part[1] for part in flatten_tensors(pytorch_module(x, state))],
    )
    assert_tensors_close(wrap(fastlstm_module)(x[0]), pytorch_module(x[0]))
    assert_tensors_close(wrap(fastlstm_module)(x, state, reset=[1, 1]), state)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
@pytest.mark.parametrize("wrap", [lambda module: module, force_fallback])
def test_random_masks_follow_manual_seed_and_training_mode(option, wrap):
    gru = fastlstm.torch.GRU(3, 16, 2, **{option: 0.5})
    x = torch.randn(5, 4, 3)
    call = wrap(gru)
    torch.manual_seed(1)
    first = call(x)[0]
    second = call(x)[0]
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    with torch.no_grad():
        assert_tensors_equal(call(x)[0], first)
    gru.eval()
    initial_rng_state = torch.get_rng_state()
    assert_tensors_equal(call(x), call(x))
    assert torch.equal(torch.get_rng_state(), initial_rng_state)
