"""Under enable(), torch.nn modules run on the engine, and otherwise behave as without it."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastlstm.torch
from fastlstm.torch._dispatcher import ON_ENGINE
from tests.support.frameworks import import_or_skip
from tests.support.platforms import IS_X86
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_loss,
    compute_results,
    create_random_tensor,
    dispatch_counts,
    flatten_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore::Warning:torch")


def run_with_and_without_enable(compute, precision=None):
    """Returns compute() without enable(), compute() with it, and the dispatch counts."""
    expected = compute()
    dispatch_counts.clear()
    with fastlstm.torch.enable(precision):
        return expected, compute(), dict(dispatch_counts)


def assert_engine_matches_pytorch(compute, tolerance=1e-11):
    expected, actual, outcome_counts = run_with_and_without_enable(compute)
    assert list(outcome_counts) == [ON_ENGINE]
    assert_tensors_close(actual, expected, tolerance)


@st.composite
def draw_module_with_inputs(draw):
    kind = draw(st.sampled_from(LAYER_KINDS * 2 + CELL_KINDS))
    options = {"bias": draw(st.booleans()), "dtype": torch.float64}
    if kind.startswith("RNN"):
        options["nonlinearity"] = draw(st.sampled_from(["tanh", "relu"]))
    if kind in LAYER_KINDS:
        options |= {name: draw(st.booleans()) for name in ("batch_first", "bidirectional")}
        options["num_layers"] = draw(st.integers(1, 3))
    if kind == "LSTM":
        options["proj_size"] = draw(st.sampled_from([0, 2]))
    module = getattr(nn, kind)(3, 5, **options)
    input_format = draw(st.sampled_from(["batch", "one", "packed"]))
    x = create_random_tensor(*[4] * ((kind in LAYER_KINDS) + (input_format != "one")), 3)
    if input_format == "packed" and kind in LAYER_KINDS:
        lengths = draw(st.lists(st.integers(1, 4), min_size=4, max_size=4))
        x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
        x = x._replace(data=x.data.detach().requires_grad_())
    final_state = flatten_tensors(module(x))[kind in LAYER_KINDS :]
    state = [create_random_tensor(*part.shape) for part in final_state]
    return module, x, draw(st.sampled_from([None, tuple(state) if len(state) == 2 else state[0]]))


@settings(max_examples=150)
@given(draw_module_with_inputs())
def test_outputs_gradients_and_trained_weights_match_pytorch(problem):
    original, *inputs = problem

    def train():
        module = copy.deepcopy(original)
        actual = compute_results(module, *inputs)
        optimizer = torch.optim.SGD(module.parameters(), 0.01, 0.9)
        for _ in range(3):
            optimizer.zero_grad()
            compute_loss(module(*inputs)).backward()
            optimizer.step()
        with torch.inference_mode():
            return [*actual, *module.parameters(), *flatten_tensors(module(*inputs))]

    assert_engine_matches_pytorch(train, 1e-9)


def test_enable_ends_on_disable_or_context_exit():
    lstm = nn.LSTM(64, 64)
    x = torch.randn(20, 8, 64)
    pytorch_output = lstm(x)[0]
    float32_output, int16_output = (
        fastlstm.torch.accelerate(copy.deepcopy(lstm), p)(x)[0] for p in (None, "int16")
    )
    assert torch.equal(float32_output, int16_output) != IS_X86
    assert not torch.equal(float32_output, pytorch_output)
    fastlstm.torch.enable()
    try:
        with pytest.raises(KeyError), fastlstm.torch.enable("int16"):  # noqa: PT012
            assert_tensors_equal(lstm(x)[0], int16_output)
            raise KeyError
        assert_tensors_equal(lstm(x)[0], float32_output)
        with torch.autocast("cpu"):
            assert_tensors_equal(lstm(x)[0], int16_output.bfloat16())
        with pytest.raises(ValueError, match="precision is 'int4'"):
            fastlstm.torch.enable("int4")
        actual = []
        thread = threading.Thread(target=lambda: actual.append(lstm(x)[0]))
        thread.start()
        thread.join()
        assert_tensors_equal(actual, [float32_output])
    finally:
        fastlstm.torch.disable()
    assert_tensors_equal(lstm(x)[0], pytorch_output)
    assert type(lstm) is nn.LSTM


def test_enable_context_is_thread_safe():
    lstm = nn.LSTM(3, 5)
    x = torch.randn(4, 2, 3)

    def run_in_context(_):
        with fastlstm.torch.enable():
            return lstm(x)[0]

    dispatch_counts.clear()
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(run_in_context, range(600)))
        assert list(dispatch_counts) == [ON_ENGINE]
        dispatch_counts.clear()
        assert_tensors_close(actual, [lstm(x)[0]] * 600, 1e-6)
    assert not dispatch_counts


def test_saved_tensor_hooks_may_downcast():
    lstm = nn.LSTM(64, 64)
    x = torch.randn(20, 8, 64)
    hooks = lambda t: (t.dtype, t.bfloat16()), lambda saved: saved[1].to(saved[0])
    expected = compute_results(lstm, x)
    with fastlstm.torch.enable("int16"), torch.autograd.graph.saved_tensors_hooks(*hooks):
        actual = compute_results(lstm, x)
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(actual, expected, strict=True))


def test_enable_applies_to_module_and_tensor_subclasses():
    class DoublingGRU(nn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    class TensorSubclass(torch.Tensor):
        pass

    module = DoublingGRU(3, 5).double()
    x = create_random_tensor(4, 2, 3).as_subclass(TensorSubclass)
    assert_engine_matches_pytorch(lambda: compute_results(module, x))
    with fastlstm.torch.enable():
        assert type(module(x)) is TensorSubclass


def test_dropout_applies_only_in_training():
    lstm = nn.LSTM(3, 50, 2, dropout=0.5).double()
    x = create_random_tensor(4, 2, 3)
    with fastlstm.torch.enable():
        first, second = (torch.manual_seed(1) and lstm(x)[0] for _ in range(2))
        assert torch.equal(first, second)
        assert not torch.equal(first, lstm(x)[0])
    assert_engine_matches_pytorch(lambda: lstm.eval()(x))


@pytest.mark.parametrize(
    ("shape", "dtype", "fallback_reason"),
    [((4, 2, 3), torch.bfloat16, "the dtype torch.bfloat16"), ((4, 0, 3), torch.float32, "shapes")],
)
def test_unsupported_calls_fall_back_to_pytorch(shape, dtype, fallback_reason):
    gru = nn.GRU(3, 5, dtype=dtype)
    x = create_random_tensor(*shape, dtype=dtype)
    expected, actual, outcome_counts = run_with_and_without_enable(lambda: compute_results(gru, x))
    assert_tensors_equal(actual, expected)
    assert [reason[: len(fallback_reason)] for reason in outcome_counts] == [fallback_reason]


def test_invalid_operator_arguments_raise_pytorch_errors():
    x = create_random_tensor(4, 2, 3)
    h = create_random_tensor(1, 2, 5)
    weights = list(nn.GRU(3, 5).double().parameters())
    options = True, 1, 0.0, False, False

    def collect_errors():
        actual = []
        for arguments in [
            (x, h, weights[:3], *options, False),
            (x, h[:, :1], weights, *options, False),
            (x.float(), h, weights, *options, False),
            (x, h, weights[::-1], *options, False),
            (x[0], torch.tensor([2, 2]), h, weights, *options),
        ]:
            with pytest.raises((RuntimeError, IndexError)) as error:
                torch.gru(*arguments)
            actual.append(str(error.value))
        return actual

    expected, actual, _ = run_with_and_without_enable(collect_errors)
    assert actual == expected


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_transforms_and_dispatch_modes_fall_back_to_pytorch(kind):
    module = getattr(nn, kind)(3, 5).double()
    x = create_random_tensor(4, 3).detach()

    def compute_output(x):
        return flatten_tensors(module(x))[0]

    def apply_transforms():
        with FlopCounterMode(display=False) as counter:
            compute_output(x)
        with torch.autograd.forward_ad.dual_level():
            dual = compute_output(torch.autograd.forward_ad.make_dual(x, x))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        jacobians = [
            jacobian(compute_output)(x) for jacobian in (torch.func.jacrev, torch.func.jacfwd)
        ]
        return counter.get_total_flops(), tangent, jacobians

    expected, actual, outcome_counts = run_with_and_without_enable(apply_transforms)
    assert_tensors_equal(actual, expected)
    assert ON_ENGINE not in outcome_counts
    y = x.clone().requires_grad_()
    with fastlstm.torch.enable():
        assert torch.autograd.gradgradcheck(compute_output, [y], fast_mode=True)
        if kind in CELL_KINDS[1:]:  # PyTorch supports vmap only for these cells.
            assert_tensors_close(torch.vmap(compute_output)(x[None])[0], compute_output(x))


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = getattr(nn, kind)(3, 5)
        self.cell = getattr(nn, kind + "Cell")(5, 2)

    def forward(self, x):
        return flatten_tensors(self.cell(self.layer(x.sin())[0][-1]))[0].cos()


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_compiled_model_runs_layers_on_engine(kind):
    model = Tagger(kind).double()
    x = create_random_tensor(4, 2, 3)

    def run_compiled():
        torch.compiler.reset()
        return compute_results(model, x, call=torch.compile(model, backend="aot_eager"))

    expected, actual, outcome_counts = run_with_and_without_enable(run_compiled)
    assert_tensors_close(actual, expected)
    assert ON_ENGINE in outcome_counts


@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_enable_does_not_change_exported_program(kind):
    model = Tagger(kind).eval()
    x = torch.randn(4, 2, 3)

    def export_model():
        program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
        return [variant.graph_module.code for variant in (program, program.run_decompositions())]

    expected, actual, _ = run_with_and_without_enable(export_model)
    assert actual == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", LAYER_KINDS)
def test_enable_does_not_change_onnx_export(kind, dynamo):
    onnxruntime = import_or_skip("onnxruntime")
    if dynamo:
        import_or_skip("onnxscript")
    model = Tagger(kind).eval()
    x = torch.randn(4, 2, 3)
    if not dynamo:
        model = model.layer  # The TorchScript exporter does not support the cells.

    def export_model():
        file = io.BytesIO()
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=dynamo, verbose=False)
        session = onnxruntime.InferenceSession(file.getvalue())
        return torch.from_numpy(session.run(None, {"x": 2 * x.numpy()})[0])

    expected, actual, _ = run_with_and_without_enable(export_model)
    assert_tensors_equal(actual, expected)
    assert_tensors_close(actual, flatten_tensors(model(2 * x))[0], 1e-5)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("enabled_passes", ["forward", "backward", "forward and backward"])
@pytest.mark.parametrize("kind", [*LAYER_KINDS, "packed"])
def test_checkpoint_reproduces_dropout_masks_across_context_boundary(
    kind, enabled_passes, use_reentrant
):
    module = getattr(nn, "LSTM" if kind == "packed" else kind)(3, 3, 2, dropout=0.5).double()
    x = create_random_tensor(4, 2, 3)

    def run_forward(x):
        packed_or_padded = pack_padded_sequence(x, [4, 2]) if kind == "packed" else x
        return flatten_tensors(module(module(packed_or_padded)[0]))[0]

    def make_phase_context(name):
        return fastlstm.torch.enable() if name in enabled_passes else nullcontext()

    with make_phase_context("forward"):
        torch.manual_seed(1)
        expected = compute_results(module, x, call=run_forward)[1:]
        torch.manual_seed(1)
        y = checkpoint(run_forward, x, use_reentrant=use_reentrant)
    with make_phase_context("backward"):
        compute_loss(y).backward()
    assert_tensors_close([tensor.grad for tensor in (x, *module.parameters())], expected)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("first_is_enabled", [True, False])
def test_checkpoints_with_same_seed_recompute_with_their_forward_kernel(
    first_is_enabled, use_reentrant
):
    lstm = nn.LSTM(3, 3, 2, dropout=0.5).double()
    x = create_random_tensor(4, 2, 3)
    pending = []
    for is_enabled in (first_is_enabled, not first_is_enabled):
        with fastlstm.torch.enable() if is_enabled else nullcontext():
            torch.manual_seed(1)
            expected = compute_results(lstm, x, call=lambda x: lstm(x)[0])[1]
            torch.manual_seed(1)
            y = checkpoint(lambda x: lstm(x)[0], x, use_reentrant=use_reentrant)
            pending.append((y, expected))
    for y, expected in pending:
        x.grad = None
        compute_loss(y).backward()
        assert_tensors_close(x.grad, expected)


def test_checkpoint_without_preserved_rng_state_runs_on_engine():
    gru = nn.GRU(3, 3, 2, dropout=0.5).double()
    options = {"preserve_rng_state": False}
    dispatch_counts.clear()
    with fastlstm.torch.enable():
        compute_loss(
            checkpoint(gru, create_random_tensor(4, 2, 3), use_reentrant=False, **options)
        ).backward()
    assert list(dispatch_counts) == [ON_ENGINE]


def test_checkpoint_raises_if_recomputation_cannot_run_on_engine():
    gru = nn.GRU(3, 3, 2, dropout=0.5).double()
    with fastlstm.torch.enable():
        y = checkpoint(lambda x: gru(x)[0], create_random_tensor(4, 2, 3), use_reentrant=True)
        with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="dropout masks"):
            y.sum().backward()


@settings(max_examples=100)
@given(draw_module_with_inputs(), st.sampled_from([torch.bfloat16, torch.float16]), st.data())
def test_autocast_output_dtypes_match_pytorch(problem, autocast_dtype, data):
    module, x, hx = problem
    x_dtype, state_dtype = (
        data.draw(st.sampled_from([torch.float32, autocast_dtype])) for _ in "xh"
    )
    if hx is not None:
        hx = (
            tuple(part.to(state_dtype) for part in hx)
            if isinstance(hx, tuple)
            else hx.to(state_dtype)
        )

    def run_forward():
        with torch.autocast("cpu", autocast_dtype):
            return flatten_tensors(module.float()(x.to(x_dtype), hx))

    try:
        expected = run_forward()
    except RuntimeError:  # oneDNN does not support autocast_dtype on this CPU.
        reject()
    dispatch_counts.clear()
    with fastlstm.torch.enable():
        assert_tensors_close(run_forward(), expected, 0.1)
    assert list(dispatch_counts) == [ON_ENGINE]


@pytest.mark.parametrize("has_linear", [False, True])
def test_autocast_output_supports_index_assignment(has_linear):
    lstm = nn.LSTM(3, 5)
    linear = nn.Linear(3, 3) if has_linear else nn.Identity()
    out = torch.zeros(4, 6, 5, dtype=torch.bfloat16)
    x = torch.randn(4, 2, 3)
    with fastlstm.torch.enable(), torch.autocast("cpu"):
        out[:, [1, 4]] = lstm(linear(x))[0]
    assert_tensors_close(out[:, [1, 4]].float(), lstm(linear(x))[0], 0.01)
