"""The modules of fastlstm.torch as drop-in replacements for those of torch.nn."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import fastlstm.torch
from fastlstm._core.native import get_parameter_shapes
from tests.support.platforms import run_python
from tests.support.problems import join_state
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_results,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
)

TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-11}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=150)
@given(st.data())
def test_layers_match_torch_nn(data):
    def draw_choice(*values):
        return data.draw(st.sampled_from(values))

    kind = draw_choice(*LAYER_KINDS)
    dtype = draw_choice(*TOLERANCE)
    input_size = draw_choice(1, 5, 17)
    hidden_size = draw_choice(2, 7, 16, 35)
    num_layers = draw_choice(1, 2, 3)
    bias, batch_first, bidirectional = (draw_choice(False, True) for _ in range(3))
    cell_options = {
        "LSTM": {"proj_size": draw_choice(0, hidden_size // 2)},
        "RNN": {"nonlinearity": draw_choice("tanh", "relu")},
    }
    options = {"bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
    fastlstm_module, pytorch_module = create_module_pair(
        kind,
        input_size,
        hidden_size,
        num_layers,
        dtype=dtype,
        **options,
        **cell_options.get(kind, {}),
    )

    input_format = draw_choice("batch", "single", "packed", "sorted")
    step_count = draw_choice(1, 2, 9)
    batch_size = draw_choice(1, 3, 8)
    batch_shape = () if input_format == "single" else (batch_size,)
    x = create_random_tensor(
        *((*batch_shape, step_count) if batch_first else (step_count, *batch_shape)),
        input_size,
        dtype=dtype,
    )
    if input_format in ("packed", "sorted"):
        lengths = torch.randint(1, step_count + 1, batch_shape)
        lengths = lengths.sort(descending=True).values if input_format == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=input_format == "sorted")
    widths = fastlstm_module.config.state_widths.values()
    state = join_state(
        [
            create_random_tensor(num_layers * (1 + bidirectional), *batch_shape, width, dtype=dtype)
            for width in widths
        ]
    )
    state = draw_choice(state, None)

    assert_tensors_close(
        compute_results(fastlstm_module, x, state),
        compute_results(pytorch_module, x, state),
        TOLERANCE[dtype],
    )
    with torch.inference_mode():
        assert_tensors_close(fastlstm_module(x, state), pytorch_module(x, state), TOLERANCE[dtype])


@pytest.mark.parametrize("kind", CELL_KINDS)
@pytest.mark.parametrize("batch_shape", [(), (1,), (5,), (70,), (0,)])
@pytest.mark.parametrize("bias", [True, False])
def test_unrolled_cells_match_torch_nn(kind, batch_shape, bias):
    def unroll_cell(cell):
        def run_forward(x):
            state = None
            for step in x:
                state = cell(step, state)
            return state

        return compute_results(cell, x, call=run_forward)

    fastlstm_module, pytorch_module = create_module_pair(kind, 6, 19, bias)
    x = create_random_tensor(3, *batch_shape, 6)
    assert_tensors_close(unroll_cell(fastlstm_module), unroll_cell(pytorch_module))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("LSTM", (3, 5, 2, True, True, 0.5, True, 2)),
        ("GRU", (3, 5, 2, False, True, 0.5, True)),
        ("RNN", (3, 5, 2, "relu", False, True, 0.5, True)),
        ("LSTMCell", (3, 5, False)),
        ("GRUCell", (3, 5)),
        ("RNNCell", (3, 5, True, "relu")),
    ],
)
def test_positional_arguments_initial_weights_and_state_dict_match_torch_nn(kind, arguments):
    fastlstm_module, pytorch_module = create_module_pair(kind, *arguments)
    assert list(fastlstm_module.state_dict()) == list(pytorch_module.state_dict())
    assert_tensors_equal(fastlstm_module.state_dict(), pytorch_module.state_dict())
    assert all(
        getattr(fastlstm_module, name) == getattr(pytorch_module, name)
        for name in pytorch_module.__constants__
    )
    pytorch_module.reset_parameters()
    fastlstm_module.load_state_dict(pytorch_module.state_dict())
    x = create_random_tensor(4, 3)
    assert_tensors_close(fastlstm_module.eval()(x), pytorch_module.eval()(x))


def test_cell_options_register_their_parameters():
    lstm = fastlstm.torch.LSTM(3, 4, gates="io", peephole="full", layer_norm=True)
    expected = fastlstm.LSTM(3, 4, gates="io", peephole="full", layer_norm=True)
    assert lstm.config == expected.config
    assert [(n, p.shape) for n, p in lstm.named_parameters()] == list(
        get_parameter_shapes(lstm.config).items()
    )
    assert len(lstm.all_weights[0]) == len(expected.params)
    assert (lstm.gain_c_l0 == 1).all()
    assert 0 < lstm.weight_ch_l0.abs().max() <= 0.5
    assert repr(lstm) == repr(expected)


def test_packed_sequences_match_unbatched_calls():
    lstm = fastlstm.torch.LSTM(64, 64)
    sequences = [
        create_random_tensor(length, 64, dtype=torch.float32) for length in (40, 100, 1, 73)
    ]
    y, (h, _) = lstm(pack_sequence(sequences, enforce_sorted=False))
    gradients = torch.autograd.grad(y.data.sum(), sequences)
    padded, _ = pad_packed_sequence(y)
    for index, sequence in enumerate(sequences):
        expected_y, (expected_h, _) = lstm(sequence)
        assert_tensors_equal(
            [padded[: len(sequence), index], h[:, index]], [expected_y, expected_h]
        )
        assert_tensors_close(
            gradients[index], torch.autograd.grad(expected_y.sum(), sequence)[0], 1e-6
        )


def test_strided_views_match_torch_nn():
    fastlstm_module, pytorch_module = create_module_pair("GRU", 4, 6)
    state = create_random_tensor(1, 6, 3).transpose(1, 2)
    views = [
        create_random_tensor(3, 4, 5).permute(2, 0, 1),
        create_random_tensor(5, 1, 4).expand(5, 3, 4),
        create_random_tensor(5, 3, 1).expand(5, 3, 4),
        create_random_tensor(10, 3, 9)[::2, :, 2:6],
        torch._neg_view(create_random_tensor(5, 3, 4)),
    ]
    for x in views:
        assert_tensors_close(
            compute_results(fastlstm_module, x, state), compute_results(pytorch_module, x, state)
        )


def test_contiguous_tensors_are_not_copied_and_stay_resizable():
    lstm = fastlstm.torch.LSTM(4, 6)
    x = torch.randn(5, 3, 4)
    state = (torch.randn(1, 3, 6), torch.randn(1, 3, 6))
    with torch.profiler.profile() as profile:
        lstm(x, state)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    assert all(t.untyped_storage().resizable() for t in (x, *state, *lstm.parameters()))


def test_dropout_batch_first_and_nonlinearity_are_assignable():
    x = create_random_tensor(4, 2, 3)
    fastlstm_module, pytorch_module = create_module_pair("GRU", 3, 5, 2, dropout=0.5)
    for module in (fastlstm_module, pytorch_module):
        module.dropout = 0.0
        module.batch_first = True
    assert_tensors_close(fastlstm_module(x), pytorch_module(x))
    fastlstm_module, pytorch_module = create_module_pair("RNNCell", 3, 5)
    fastlstm_module.nonlinearity = pytorch_module.nonlinearity = "relu"
    assert_tensors_close(fastlstm_module(x[0]), pytorch_module(x[0]))


def test_copies_and_pickles_have_independent_weights():
    lstm = fastlstm.torch.LSTM(3, 5, peephole="diagonal")
    x = torch.randn(4, 2, 3)
    expected = lstm(x)
    file = io.BytesIO()
    torch.save(lstm, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    copies = [copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm)), loaded]
    nn.init.zeros_(lstm.weight_ih_l0)
    for clone in copies:
        assert_tensors_equal(clone(x), expected)


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_other_dtypes_and_devices_fall_back_to_pytorch(kind):
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 5, dtype=torch.float32)
    x = torch.randn(4, 3)
    for dtype in (torch.float64, torch.bfloat16, torch.float32):
        assert_tensors_close(
            fastlstm_module.to(dtype)(x.to(dtype)), pytorch_module.to(dtype)(x.to(dtype)), 1e-6
        )
    actual = flatten_tensors(fastlstm_module.to("meta")(x.to("meta")))
    assert [(t.shape, t.is_meta) for t in actual] == [
        (t.shape, True) for t in flatten_tensors(pytorch_module(x))
    ]


X = torch.zeros(60, 8, 13)
TRANSPOSED_STATE = torch.zeros(60, 1, 5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("x", "keywords", "error", "message"),
    [
        (torch.zeros(3, 5, 2), {}, ValueError, r"input has shape \(3, 5, 2\), expected .*13"),
        (torch.zeros(1, 1, 1, 13), {}, ValueError, "input has shape"),
        (X.double(), {}, ValueError, "input has dtype torch.float64, expected torch.float32"),
        (X.numpy(), {}, TypeError, "input is a ndarray, expected a tensor"),
        (X, {"hx": (TRANSPOSED_STATE,) * 2}, ValueError, r"h in hx .* = \(1, 60, 5\). batch_first"),
        (X, {"hx": torch.zeros(1, 60, 5)}, TypeError, r"expected the pair \(h, c\)"),
        (X, {"hx": (None, None)}, TypeError, "h in hx is a NoneType"),
        (X, {"lengths": [9] * 60}, ValueError, "lengths holds 9"),
        (X, {"lengths": torch.ones(8)}, ValueError, r"lengths has shape \(8,\)"),
        (X, {"mask": torch.ones(8, 60)}, ValueError, r"mask has shape \(8, 60\)"),
        (X, {"reset": torch.full((60, 8), 0.5)}, ValueError, "reset holds 0.5"),
        (pack_sequence([X[0]]), {"lengths": [8]}, ValueError, "expected a padded tensor"),
        (pack_sequence([X[0, :, :2]]), {}, ValueError, "as packed data"),
    ],
)
def test_invalid_argument_is_named_in_error(device, x, keywords, error, message):
    lstm = fastlstm.torch.LSTM(13, 5, batch_first=True, device=device)
    with pytest.raises(error, match=message):
        lstm(x.to(device) if isinstance(x, torch.Tensor) else x, **keywords)


def test_weights_with_invalid_shape_or_freed_storage_are_rejected():
    cell = fastlstm.torch.GRUCell(3, 4)
    x = torch.zeros(3)
    cell(x)
    full_weight = cell.weight_hh.data
    cell.weight_hh.data = full_weight[:6]  # Keeps the data pointer
    with pytest.raises(ValueError, match=r"weight_hh.* is \(6, 4\) of .*expected \(12, 4\)"):
        cell(x)
    cell.weight_hh.data = full_weight
    full_weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        cell(x)


def test_conflicting_options_are_rejected():
    with pytest.raises(ValueError, match="mutually exclusive"):
        fastlstm.torch.RNN(3, 4, nonlinearity="relu", activations=["elu"])
    with pytest.raises(ValueError, match="nonlinearity is 'gelu'"):
        fastlstm.torch.RNNCell(3, 4, nonlinearity="gelu")


def test_import_error_without_pytorch_names_extra():
    result = run_python("import sys; sys.modules['torch'] = None; import fastlstm.torch")
    assert "extra 'torch'" in result.stderr
