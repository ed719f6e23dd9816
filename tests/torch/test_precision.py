"""The option `precision`, and the PyTorch settings that select int16."""

import copy
import io
import pickle
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import fastlstm.torch
from fastlstm.torch import accelerate
from tests.support.platforms import IS_X86
from tests.support.problems import join_state
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_equal,
    compute_loss,
    compute_results,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
    force_fallback,
)

WIDTH = 128  # Large enough for the engine to quantize every GEMM, also in an RNN


def create_precision_pair(kind="LSTM", **keywords):
    """Returns a float32 module and an int16 module with equal weights."""
    float32_module = getattr(fastlstm.torch, kind)(WIDTH, WIDTH, **keywords)
    int16_module = getattr(fastlstm.torch, kind)(WIDTH, WIDTH, precision="int16", **keywords)
    int16_module.load_state_dict(float32_module.state_dict())
    return float32_module, int16_module


def create_input(*leading_shape):
    return create_random_tensor(*leading_shape, WIDTH, dtype=torch.float32)


@contextmanager
def set_fp32_precision(backend, operation, value):
    torch._C._set_fp32_precision_setter(backend, operation, value)
    try:
        yield
    finally:
        torch._C._set_fp32_precision_setter(backend, operation, "none")


REDUCED_PRECISION_CONTEXTS = {
    "autocast": partial(torch.autocast, "cpu"),
    "rnn in bf16": partial(set_fp32_precision, "mkldnn", "rnn", "bf16"),
    "rnn in tf32": partial(set_fp32_precision, "mkldnn", "rnn", "tf32"),
    "mkldnn in bf16": partial(set_fp32_precision, "mkldnn", "all", "bf16"),
    "all in tf32": partial(set_fp32_precision, "generic", "all", "tf32"),
}


def wrap_in_context(context, module):
    """Runs only the forward pass inside `context`."""

    def run_forward(x):
        with context():
            return module(x)

    return run_forward


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_int16_outputs_and_gradients_are_close_to_float32(kind):
    float32_module, int16_module = create_precision_pair(kind)
    x = create_input(64)
    assert (float32_module.precision, int16_module.precision, int16_module.config.precision) == (
        None,
        *["int16"] * 2,
    )
    assert "precision='int16'" in repr(int16_module)
    state = float32_module(x) if kind in CELL_KINDS else float32_module(x)[1]
    state = join_state([part.detach() for part in flatten_tensors(state)])
    for actual, expected in zip(
        compute_results(int16_module, x, state),
        compute_results(float32_module, x, state),
        strict=True,
    ):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() < 1e-3 * expected.norm()
        assert torch.equal(actual, expected) != IS_X86


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_int8_results_are_close_to_torch_and_equal_for_each_entry_point(kind):
    stock_module = getattr(nn, kind)(WIDTH, WIDTH)
    module = getattr(fastlstm.torch, kind)(WIDTH, WIDTH, precision="int8")
    module.load_state_dict(stock_module.state_dict())
    x = create_input(64)
    expected = compute_results(stock_module, x)
    results = compute_results(module, x)
    errors = [(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True) if b.any()]
    assert max(errors) < 5e-2
    assert (max(errors) > 2e-3) == (fastlstm.info()["isa"] != "generic")
    with fastlstm.torch.enable("int8"):
        assert_tensors_equal(compute_results(stock_module, x), results)
    assert_tensors_equal(compute_results(accelerate(stock_module, "int8"), x), results)


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_assigned_precision_takes_effect(kind):
    module, int16_module = create_precision_pair(kind)
    x = create_input(64)
    initial_results = compute_results(module, x)
    module.precision = "int16"
    assert_tensors_equal(compute_results(module, x), compute_results(int16_module, x))
    with pytest.raises(ValueError, match=r"precision is 'int4'.*int16"):
        module.precision = "int4"
    module.precision = None
    assert_tensors_equal(compute_results(module, x), initial_results)


def test_accelerate_sets_precision_of_new_and_converted_modules():
    class Subclass(nn.GRU):
        pass

    normed = parametrizations.weight_norm(nn.LSTM(3, 5), "weight_hh_l0")
    model = nn.ModuleList([accelerate(normed), fastlstm.torch.GRU(3, 5, zoneout=0.1)])
    model.extend([nn.RNNCell(3, 5), Subclass(3, 5)])
    with pytest.raises(ValueError, match="precision is 'int4'"):
        accelerate(model, "int4")
    assert type(model[2]) is nn.RNNCell
    accelerate(accelerate(model, precision="int16"))
    assert [module.precision for module in model] == ["int16"] * 4
    assert model[1].zoneout == 0.1


def test_copies_and_exported_programs_preserve_precision():
    _, int16_module = create_precision_pair()
    x = create_input(16, 4)
    file = io.BytesIO()
    torch.export.save(torch.export.export(int16_module, (x.detach(),)), file)
    exported = torch.export.load(file).module()
    for clone in (copy.deepcopy(int16_module), pickle.loads(pickle.dumps(int16_module)), exported):
        assert_tensors_equal(compute_results(clone, x), compute_results(int16_module, x))


def test_precision_does_not_change_state_dict():
    fastlstm_module, pytorch_module = create_module_pair("LSTM", 3, 5)
    fastlstm_module.precision = "int16"
    assert_tensors_equal(fastlstm_module.state_dict(), pytorch_module.state_dict())
    assert fastlstm_module.state_dict()._metadata == pytorch_module.state_dict()._metadata


def test_float64_ignores_precision():
    float32_module, int16_module = create_precision_pair(dtype=torch.float64)
    x = create_random_tensor(64, WIDTH)
    assert_tensors_equal(compute_results(int16_module, x), compute_results(float32_module, x))
    assert (int16_module.precision, int16_module.config.precision) == ("int16", None)
    assert int16_module.float().config.precision == "int16"


@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
def test_aten_fallback_ignores_precision(kind):
    fastlstm_module, pytorch_module = create_module_pair(kind, WIDTH, WIDTH, dtype=torch.float32)
    x = create_input(64)
    fastlstm_module.precision = "int16"
    assert_tensors_equal(force_fallback(fastlstm_module)(x), force_fallback(pytorch_module)(x))
    if kind in CELL_KINDS:
        fastlstm_module.bias_hh = pytorch_module.bias_hh = (
            None  # Such a cell runs torch.nn's forward.
        )
        assert_tensors_equal(fastlstm_module(x), pytorch_module(x))


def test_torch_func_ignores_precision():
    float32_module, int16_module = create_precision_pair("GRUCell")
    x = create_input(2, 64)
    assert_tensors_equal(torch.func.vmap(int16_module)(x), torch.func.vmap(float32_module)(x))


@pytest.mark.parametrize("name", REDUCED_PRECISION_CONTEXTS)
@pytest.mark.parametrize(
    ("kind", "leading_shape"),
    [("LSTM", (47,)), ("LSTM", (12, 4)), ("GRU", (49,)), ("LSTMCell", (64,))],
)
def test_pytorch_settings_select_int16_for_both_passes(name, kind, leading_shape):
    float32_module, int16_module = create_precision_pair(kind)
    x = create_input(*leading_shape)
    assert_tensors_equal(
        compute_results(
            float32_module,
            x,
            call=wrap_in_context(REDUCED_PRECISION_CONTEXTS[name], float32_module),
        ),
        compute_results(int16_module, x),
    )
    assert float32_module.precision is None


def test_autocast_selects_int16_for_packed_input_bfloat16_input_and_checkpoints():
    float32_module, int16_module = create_precision_pair()
    x = create_input(16, 4)
    packed = pack_sequence([create_input(40), create_input(30)])
    call = wrap_in_context(REDUCED_PRECISION_CONTEXTS["autocast"], float32_module)
    assert_tensors_equal(
        compute_results(float32_module, packed, call=call), compute_results(int16_module, packed)
    )
    assert_tensors_equal(call(x.bfloat16()), int16_module(x.bfloat16().float()))
    call = wrap_in_context(
        REDUCED_PRECISION_CONTEXTS["autocast"],
        partial(checkpoint, float32_module, use_reentrant=False),
    )
    assert_tensors_equal(
        compute_results(float32_module, x, call=call), compute_results(int16_module, x)
    )


def test_unrelated_settings_and_backward_only_autocast_keep_float32():
    float32_module, _ = create_precision_pair()
    x = create_input(16, 4)
    expected = compute_results(float32_module, x)
    with set_fp32_precision("generic", "all", "tf32"), set_fp32_precision("mkldnn", "rnn", "ieee"):
        assert_tensors_equal(compute_results(float32_module, x), expected)
    with set_fp32_precision("mkldnn", "conv", "bf16"):
        assert_tensors_equal(compute_results(float32_module, x), expected)
    loss = compute_loss(float32_module(x))
    with torch.autocast("cpu"):
        assert_tensors_equal(torch.autograd.grad(loss, x)[0], expected[3])


@pytest.mark.parametrize("name", ["autocast", "rnn in tf32", "mkldnn in bf16"])
def test_compiled_code_follows_pytorch_settings(name):
    torch.compiler.reset()
    float32_module, int16_module = create_precision_pair()
    x = create_input(16, 4)
    compiled = torch.compile(float32_module, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_tensors_equal(
                compute_results(float32_module, x, call=compiled),
                compute_results(float32_module, x),
            )
            actual = compute_results(
                float32_module, x, call=wrap_in_context(REDUCED_PRECISION_CONTEXTS[name], compiled)
            )
        assert_tensors_equal(actual, compute_results(int16_module, x))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_keeps_export_time_precision(strict):
    float32_module, int16_module = create_precision_pair()
    x = create_input(16, 4).detach()
    with REDUCED_PRECISION_CONTEXTS["rnn in bf16"]():
        program = torch.export.export(float32_module, (x,), strict=strict)
    assert_tensors_equal(flatten_tensors(program.module()(x)), flatten_tensors(int16_module(x)))
