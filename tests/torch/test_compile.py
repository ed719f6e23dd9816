"""torch.compile, torch.export, tracing, and the custom operators."""

import io
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim, draft_export, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence

import fastlstm.torch
from fastlstm.torch._layer_spec import get_layer_spec
from tests.support.frameworks import import_or_skip
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compile_module,
    compute_loss,
    compute_results,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
)


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


@pytest.mark.skipif(sys.platform == "win32" and not shutil.which("cl"), reason="needs MSVC")
def test_inductor_backend_matches_eager():
    lstm = fastlstm.torch.LSTM(320, 64)
    call = compile_module(lambda x: lstm(x.transpose(0, 1))[0], backend="inductor")
    x = create_random_tensor(3, 100, 320, dtype=torch.float32)
    expected = compute_results(lstm, x, call=lambda x: lstm(x.transpose(0, 1))[0])
    assert_tensors_equal(compute_results(lstm, x, call=call), expected)


@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
def test_compiled_module_equals_eager(kind):
    module = getattr(fastlstm.torch, kind)(3, 5, dtype=torch.float64)
    x = create_random_tensor(4, 3)
    assert_tensors_equal(
        compute_results(module, x, call=compile_module(module)), compute_results(module, x)
    )
    with torch.no_grad():
        assert_tensors_equal(compile_module(module)(x), module(x))


def test_dynamic_graph_handles_all_lengths_with_options_and_random_masks():
    options = {"dropout": 0.3, "zoneout": 0.2, "layer_norm": True, "proj_size": 4}
    lstm = fastlstm.torch.LSTM(3, 6, 2, batch_first=True, bidirectional=True, **options).double()
    call = compile_module(lstm, dynamic=True)
    for step_count, stance in ((7, "default"), (11, "fail_on_recompile")):
        x = create_random_tensor(5, step_count, 3)
        state = (create_random_tensor(4, 5, 4), create_random_tensor(4, 5, 6))
        keywords = {
            "lengths": torch.randint(step_count, (5,)),
            "reset": torch.rand(5, step_count) < 0.3,
        }
        torch.manual_seed(step_count)
        expected = compute_results(lstm, x, state, **keywords)
        torch.manual_seed(step_count)
        with torch.compiler.set_stance(stance):
            assert_tensors_equal(compute_results(lstm, x, state, call=call, **keywords), expected)


def test_compiled_code_tracks_weights_training_mode_and_autocast():
    gru = fastlstm.torch.GRU(3, 5, zoneout=0.5)
    x = torch.randn(4, 2, 3)
    call = compile_module(gru)
    call(x)
    gru.eval().weight_hh_l0.data.mul_(2)
    assert_tensors_equal(call(x), gru(x))
    with torch.autocast("cpu"):
        assert_tensors_equal(call(x.bfloat16()), gru(x.bfloat16()))


def test_compiled_packed_input_matches_eager():
    lstm = fastlstm.torch.LSTM(3, 5, dtype=torch.float64)
    x = create_random_tensor(4, 3, 3)

    def run_forward(x):
        return lstm(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))

    actual = compute_results(lstm, x, call=compile_module(run_forward, fullgraph=False))
    assert_tensors_close(actual, compute_results(lstm, x, call=run_forward))


@pytest.mark.parametrize("lengths", [None, torch.tensor([2, 0, 4])])
def test_aten_fallback_runs_outside_compiled_graph(lengths):
    lstm = fastlstm.torch.LSTM(3, 5, dtype=torch.float16)
    x = create_random_tensor(4, 3, 3, dtype=torch.float16)
    call = compile_module(lstm, fullgraph=False)
    assert_tensors_equal(
        compute_results(lstm, x, call=call, lengths=lengths),
        compute_results(lstm, x, lengths=lengths),
    )


def test_compiled_vmap_of_grad_matches_loop():
    gru = fastlstm.torch.GRU(3, 4, layer_norm=True, dtype=torch.float64)
    x = create_random_tensor(2, 3, 3)
    per_sample = torch.func.vmap(torch.func.grad(lambda sample: gru(sample)[0].sum()))
    expected = torch.stack([torch.autograd.grad(gru(sample)[0].sum(), sample)[0] for sample in x])
    assert_tensors_close(compile_module(per_sample)(x.detach()), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_accepts_dynamic_shapes(strict):
    fastlstm_module, pytorch_module = create_module_pair("LSTM", 320, 64)
    shapes = ({0: Dim("steps"), 1: Dim("batch")},)
    example = (create_random_tensor(100, 2, 320).detach(),)
    file = io.BytesIO()
    torch.export.save(
        export(fastlstm_module.eval(), example, dynamic_shapes=shapes, strict=strict), file
    )
    program = torch.export.load(file).module()
    for step_count in (7, 300):
        x = create_random_tensor(step_count, 3, 320)
        assert_tensors_close(compute_results(program, x), compute_results(pytorch_module, x))


def test_exported_program_supports_double_backward_and_rejects_forward_mode():
    gru = fastlstm.torch.GRU(2, 3, dtype=torch.float64)
    x = create_random_tensor(3, 2, 2)
    lengths = torch.tensor([3, 1])
    program = export(gru, (x.detach(),), {"lengths": lengths}).run_decompositions().module()

    def run_forward(x):
        return program(x, lengths=lengths)[0]

    assert_tensors_equal(run_forward(x), gru(x, lengths=lengths)[0])
    assert torch.autograd.gradgradcheck(run_forward, x, fast_mode=True)
    with pytest.raises(NotImplementedError, match="forward-mode"), torch.no_grad():
        torch.func.jvp(run_forward, (x,), (x,))


@pytest.mark.parametrize(
    ("kind", "is_training", "options"),
    [
        ("LSTM", True, {"bidirectional": True, "zoneout": 0.3}),
        ("GRU", False, {"batch_first": True}),
    ],
)
def test_custom_operators_pass_opcheck(kind, is_training, options):
    module = getattr(fastlstm.torch, kind)(3, 5, dtype=torch.float64, **options)
    spec = get_layer_spec(module.config, True)
    weights = list(module.parameters())
    x = create_random_tensor(4, 4, 3)
    state = [create_random_tensor(spec.sublayer_count, 4, width) for width in spec.state_widths]
    step_arguments = (torch.tensor([4, 0, 2, 3]), None, torch.rand(4, 4) < 0.3, torch.tensor(7))
    tape_size_per_token = spec.tape_sizes[torch.float64].per_token
    forward = torch.ops.fastlstm.recurrent
    backward = torch.ops.fastlstm.recurrent_backward
    report = torch.library.opcheck(
        forward,
        (
            spec.serialized,
            x,
            state,
            weights,
            *step_arguments,
            tape_size_per_token if is_training else 0,
        ),
    )
    assert set(report.values()) == {"SUCCESS"}

    *outputs, tape = (
        t.detach()
        for t in forward(spec.serialized, x, state, weights, *step_arguments, tape_size_per_token)
    )
    arguments = (
        spec.serialized,
        outputs,
        [w.detach() for w in weights],
        tape,
        *step_arguments,
        is_training,
    )
    assert set(torch.library.opcheck(backward, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("options", [{}, {"zoneout": 0.2}], ids=str)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNNCell"])
def test_make_fx_records_operations_instead_of_constants(kind, options, pre_dispatch):
    module = getattr(fastlstm.torch, kind)(3, 5, dtype=torch.float64, **options).eval()
    graph = make_fx(lambda x: module(x), pre_dispatch=pre_dispatch)(create_random_tensor(4, 3))
    x = create_random_tensor(4, 3)
    assert_tensors_close(graph(x), module(x))


@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
def test_make_fx_records_operations_under_enable(kind):
    module = getattr(nn, kind)(3, 5, dtype=torch.float64)
    x = create_random_tensor(4, 3)
    with fastlstm.torch.enable():
        graph = make_fx(lambda x: module(x), pre_dispatch=True)(create_random_tensor(4, 3))
    assert_tensors_close(graph(x), module(x))


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("LSTM", {}),
        ("GRU", {"lengths": torch.tensor(2)}),
        ("LSTMCell", {"reset": torch.ones(4) > 0}),
    ],
)
def test_draft_export_supports_gradients(kind, keywords):
    module = getattr(fastlstm.torch, kind)(3, 5, dtype=torch.float64)
    x = create_random_tensor(4, 3)
    program = draft_export(module, (create_random_tensor(4, 3).detach(),), keywords).module()
    assert_tensors_close(
        compute_results(program, x, **keywords), compute_results(module, x, **keywords)
    )


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNNCell"])
def test_backward_runs_inside_compiled_function(kind, is_accelerated):
    module = getattr(nn, kind)(3, 5, dtype=torch.float64)
    x = create_random_tensor(4, 3)

    def compute_gradients(call):
        module.zero_grad()
        compute_loss(call(x)).backward()
        return [parameter.grad for parameter in module.parameters()]

    expected = compute_gradients(module)
    train = compile_module(compute_gradients, fullgraph=False)
    if is_accelerated:
        assert_tensors_close(
            train(torch.compiler.disable(fastlstm.torch.accelerate(module))), expected
        )
    else:
        with fastlstm.torch.enable():
            assert_tensors_close(train(module), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_traced_onnx_export_matches_module():
    onnxruntime = import_or_skip("onnxruntime")
    lstm = fastlstm.torch.accelerate(nn.Sequential(nn.LSTM(3, 5)))
    file = io.BytesIO()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps"}}}
    torch.onnx.export(lstm, (torch.randn(4, 1, 3),), file, dynamo=False, **axes)
    x = torch.randn(9, 1, 3)
    actual = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_tensors_close([torch.tensor(array) for array in actual], flatten_tensors(lstm(x)), 1e-5)


class WrapperModule(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        return self.child(x)


def test_symbolic_trace_raises_unless_modules_are_leaves():
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, nn.RNNBase)

    model = WrapperModule(fastlstm.torch.LSTM(3, 5))
    x = torch.randn(4, 3)
    with pytest.raises(TypeError, match="input is a Proxy"):
        torch.fx.symbolic_trace(model)
    assert_tensors_equal(torch.fx.GraphModule(model, Tracer().trace(model))(x), model(x))


def test_isinstance_check_works_after_accelerate_and_compile():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(3, 4, 2)

        def forward(self, x):
            state = self.rnn(x)[1]
            return (state[0] if isinstance(self.rnn, torch.nn.LSTM) else state)[-1]

    model = Model()
    x = torch.randn(5, 2, 3)
    expected = model(x)
    torch.testing.assert_close(fastlstm.torch.accelerate(model)(x), expected)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected
    )


def test_accelerated_layer_compiles_in_worker_thread_and_torch_nn_still_compiles():
    def train_layer(layer, **options):
        compiled = torch.compile(lambda x: layer(x)[0].sum(), backend="aot_eager", **options)
        return torch.autograd.grad(compiled(torch.ones(4, 2, 3)), layer.weight_hh_l0)

    layer = torch.nn.LSTM(3, 4)
    expected = train_layer(layer)
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(train_layer, fastlstm.torch.accelerate(layer), fullgraph=True).result()
    torch.testing.assert_close(actual, expected)
