"""Only compilation depends on PyTorch's private API."""

import re
from pathlib import Path

import fastlstm
from tests.support.platforms import run_python


def assert_script_succeeds(code):
    result = run_python(code)
    assert result.returncode == 0, result.stderr


def test_only_internals_uses_private_torch_names():
    private_name_pattern = re.compile(r"\b(torch|forward_ad|aten)(\.\w+)*(\.| import )_[a-zA-Z]")
    file_names = [
        path.name
        for path in Path(fastlstm.__file__).parent.rglob("*.py")
        if "interop" not in path.parts
        and private_name_pattern.search(path.read_text("utf-8").replace("fastlstm.torch", ""))
    ]
    assert file_names == ["_internals.py"]


def test_dynamo_is_not_imported_until_compilation():
    assert_script_succeeds("""
        import sys, torch, fastlstm.torch
        fastlstm.torch.enable()
        fastlstm_layer = fastlstm.torch.LSTM(2, 3)
        torch_layer = torch.nn.LSTM(2, 3)
        x = torch.ones(4, 2)
        (fastlstm_layer(x)[0] + torch_layer(x)[0]).sum().backward()
        assert "torch._dynamo" not in sys.modules

        compiled = torch.compile(fastlstm_layer, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x)[0], fastlstm_layer(x)[0])

        graphs = []
        def record_graph(graph, inputs):
            graphs.append(graph)
            return graph
        compiled = torch.compile(lambda: torch_layer(x), backend=record_graph)
        assert torch.equal(compiled()[0], torch_layer(x)[0])
        assert not graphs
    """)


def test_import_does_not_patch_dynamo_and_layers_run_without_wrap_module():
    assert_script_succeeds("""
        import torch
        from torch._dynamo.variables.builder import VariableBuilder
        original_members = dict(vars(VariableBuilder))
        import fastlstm.torch
        assert dict(vars(VariableBuilder)) == original_members
        del VariableBuilder.wrap_module
        fastlstm.torch.GRU(2, 3)(torch.ones(4, 2))[0].sum().backward()
    """)


def test_eager_calls_use_public_substitutes_for_missing_bindings():
    assert_script_succeeds("""
        import torch
        names = '''_has_storage _is_any_autocast_enabled _get_fp32_precision_getter _is_tracing
            _len_torch_dispatch_stack _DisableFuncTorch _are_functorch_transforms_active'''.split()
        # PyTorch itself needs these bindings, so they are removed only during the import.
        removed_bindings = {name: vars(torch._C).pop(name) for name in names}
        import fastlstm.torch
        vars(torch._C).update(removed_bindings)

        gru = fastlstm.torch.GRU(64, 64)
        x = torch.randn(50, 64, requires_grad=True)
        def compute_loss(x):
            return gru(x, lengths=[49])[0].sum()
        (expected_gradient,) = torch.autograd.grad(compute_loss(x), x)
        torch.testing.assert_close(torch.func.grad(compute_loss)(x), expected_gradient)

        float32_output = gru(x)[0]
        with torch.autocast("cpu"):
            assert gru(x.bfloat16())[0].dtype == torch.float32
        torch.backends.mkldnn.rnn.fp32_precision = "bf16"
        assert 0 < (gru(x)[0] - float32_output).abs().max() < 1e-3
    """)
