"""CUDA tensors run on PyTorch's operators, and match the engine's results on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

import fastlstm.torch
from tests.support import assertions, problems, strategies
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_results,
    convert_to_module,
    create_module_pair,
    create_random_tensor,
    returns_sequences,
    train_module,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous"),
]

plain_layers = st.builds(
    problems.create_random_layer,
    st.sampled_from(LAYER_KINDS),
    *map(st.just, (4, 9, 2)),
    bidirectional=st.booleans(),
    batch_first=st.booleans(),
    dtype=st.just("float64"),
)


@settings(max_examples=200)
@given(
    strategies.problems(strategies.layers() | plain_layers, step_counts=(1, 2, 5)).filter(
        returns_sequences
    )
)
def test_cuda_results_match_engine_for_any_layer(problem):
    module = convert_to_module(problem.layer).eval()
    expected = train_module(problem, module)
    # cuDNN has no backward pass in evaluation mode.
    module.cuda().train(not problem.layer.config.is_random)
    assertions.assert_close(train_module(problem, module), expected, 1e-9)


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
@pytest.mark.parametrize("autocast", [False, True])
def test_modules_without_cell_options_equal_torch_nn(kind, autocast):
    fastlstm_module, pytorch_module = create_module_pair(
        kind, 8, 16, device="cuda", dtype=torch.float32
    )
    x = create_random_tensor(5, 8, dtype=torch.float32).cuda()
    with torch.autocast("cuda", enabled=autocast):
        assert_tensors_equal(
            compute_results(fastlstm_module, x), compute_results(pytorch_module, x)
        )


@pytest.mark.parametrize("options", [{}, {"layer_norm": True}])
def test_packed_input_matches_engine(options):
    lstm = fastlstm.torch.LSTM(3, 5, bidirectional=True, dtype=torch.float64, **options)
    x = pack_sequence([create_random_tensor(n, 3) for n in (2, 5, 1, 4)], enforce_sorted=False)
    expected = compute_results(lstm, x)
    assert_tensors_close(compute_results(lstm.cuda(), x.cuda()), expected, 1e-9)


@pytest.mark.parametrize("options", [{}, {"layer_norm": True}])
def test_compiled_and_exported_modules_match_eager(options):
    lstm = fastlstm.torch.LSTM(3, 5, device="cuda", dtype=torch.float64, **options)
    x = create_random_tensor(4, 2, 3).cuda()
    compiled = torch.compile(lstm, backend="aot_eager")
    assert_tensors_close(compute_results(lstm, x, call=compiled), compute_results(lstm, x), 1e-9)
    assert_tensors_close(torch.export.export(lstm, (x.detach(),)).module()(x), lstm(x), 1e-9)


def test_random_masks_follow_manual_seed():
    gru = fastlstm.torch.GRU(3, 16, 2, dropout=0.3, recurrent_dropout=0.3, zoneout=0.3).cuda()
    x = torch.randn(5, 4, 3, device="cuda")
    torch.manual_seed(1)
    first = gru(x)[0]
    second = gru(x)[0]
    torch.manual_seed(1)
    assert torch.equal(gru(x)[0], first)
    assert not torch.equal(first, second)
