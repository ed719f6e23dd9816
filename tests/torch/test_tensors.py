"""Memory ownership, aliasing and lazy tensors behave as in torch.nn, on every route."""

import copy
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastlstm.torch
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    compute_loss,
    compute_results,
    create_random_tensor,
    flatten_tensors,
)

ROUTES = pytest.mark.parametrize("route", ["enable", "accelerate"])


def assert_matches_torch_nn(route, module, compute):
    """Asserts that compute(module) is the same on the engine and on PyTorch's kernels."""
    expected = compute(copy.deepcopy(module))
    with fastlstm.torch.enable() if route == "enable" else nullcontext():
        actual = compute(module if route == "enable" else fastlstm.torch.accelerate(module))
    assert_tensors_close(actual, expected)


def make_module(kind, **options):
    return getattr(nn, kind.removeprefix("packed "))(3, 3, dtype=torch.float64, **options)


def make_call(kind, module):
    """Returns a function that accepts an x of shape (4, 2, 3), for any kind of module."""
    if kind in CELL_KINDS:
        return lambda x, *state: module(x[0], *state)
    if kind in LAYER_KINDS:
        return module
    return lambda x, *state: module(pack_padded_sequence(x, [2, 4], enforce_sorted=False), *state)


ALL_KINDS = pytest.mark.parametrize("kind", [*LAYER_KINDS, *CELL_KINDS, "packed LSTM"])


@ROUTES
@ALL_KINDS
@pytest.mark.parametrize("is_sliced", [False, True])
def test_zero_tensor_gradient_is_read_as_zeros(route, kind, is_sliced):
    """The gradient of `sgn` is a ZeroTensor without storage, and `cat` propagates slices of it."""
    x = create_random_tensor(4, 2, 3)

    def compute_gradients(module):
        gradients = []
        for index in range(len(flatten_tensors(make_call(kind, module)(x)))):
            outputs = flatten_tensors(make_call(kind, module)(x))
            selected_output = outputs.pop(index)
            torch.full_like(selected_output, torch.nan)  # Fills freed memory with NaN
            loss = (
                (
                    torch.cat([2 * selected_output.detach(), selected_output])
                    if is_sliced
                    else selected_output
                )
                .sgn()
                .sum()
            )
            gradients += torch.autograd.grad(
                loss + compute_loss(outputs), [x, *module.parameters()]
            )
        return [gradient.clone() for gradient in gradients]

    assert_matches_torch_nn(route, make_module(kind), compute_gradients)


@ROUTES
@ALL_KINDS
def test_gradient_penalty_through_l1_loss_matches_torch_nn(route, kind):
    x = create_random_tensor(4, 2, 3)

    def compute_gradients(module):
        y = flatten_tensors(make_call(kind, module)(x))[0]
        loss = functional.l1_loss(y, torch.zeros_like(y))
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(module.parameters()))

    assert_matches_torch_nn(route, make_module(kind), compute_gradients)


@ROUTES
@pytest.mark.parametrize(
    "make_lazy",
    [torch._neg_view, lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype)],
    ids=["negated", "zero"],
)
@pytest.mark.parametrize("name", ["x", "h", "weight_hh_l0", "bias_ih_l0"])
def test_lazy_tensors_are_read_by_value(route, name, make_lazy):
    module = make_module("GRU")
    tensors = {
        "x": create_random_tensor(4, 2, 3),
        "h": create_random_tensor(1, 2, 3),
        **dict(module.named_parameters()),
    }

    def run_forward(tensor):
        weights = tensors | {name: tensor}
        inputs = weights.pop("x"), weights.pop("h")
        return torch.func.functional_call(module, weights, inputs)

    lazy = make_lazy(tensors[name].detach())
    expected = run_forward(lazy.clone())
    with fastlstm.torch.enable() if route == "enable" else nullcontext():
        if route == "accelerate":
            fastlstm.torch.accelerate(module)
        assert_tensors_close(run_forward(lazy), expected)


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("name", ["x", "weight_hh_l0"])
def test_view_of_freed_storage_raises(name, offset):
    gru = fastlstm.torch.GRU(3, 3)
    x = torch.ones(9, 3)
    storage_owner = torch.ones(40)
    (x if name == "x" else gru.weight_hh_l0).data = storage_owner[offset : offset + 27].view(9, 3)
    storage_owner.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"), torch.no_grad():
        gru(x)


@ROUTES
@pytest.mark.parametrize("kind", LAYER_KINDS)
@pytest.mark.parametrize("layout", ["batch_first", "transposed"])
def test_input_buffer_can_be_reused_across_micro_batches(route, kind, layout):
    batches = np.random.default_rng(0).standard_normal((3, 4, 5, 3))

    def compute_gradients(module):
        buffer = np.empty_like(batches[0])
        loss = 0
        for batch in batches:
            buffer[:] = batch
            x = torch.from_numpy(buffer)
            loss = loss + compute_loss(module(x if module.batch_first else x.transpose(0, 1)))
        return torch.autograd.grad(loss, list(module.parameters()))

    module = make_module(kind, batch_first=layout == "batch_first")
    assert_matches_torch_nn(route, module, compute_gradients)


@pytest.mark.parametrize(
    "make_call",
    [
        lambda module, x: lambda x: module(x, lengths=[3, 4]),
        lambda module, x: torch.autocast("cpu")(module),
    ],
    ids=["lengths", "autocast"],
)
def test_input_can_be_overwritten_where_pytorch_copies_it(make_call):
    module = fastlstm.torch.GRU(3, 3)
    x = torch.randn(4, 2, 3)
    call = make_call(module, x)
    expected = compute_results(module, x, call=call)[2:]
    loss = compute_loss(call(x))
    x.numpy()[:] = 0
    assert_tensors_close(list(torch.autograd.grad(loss, list(module.parameters()))), expected)


def test_batch_first_input_of_exported_program_can_be_overwritten():
    module = fastlstm.torch.GRU(3, 3, batch_first=True)
    x = torch.randn(4, 2, 3)
    program = torch.export.export(module, (x,)).module()
    expected = compute_results(module, x)[2:]
    loss = compute_loss(program(x))
    x.numpy()[:] = 0
    assert_tensors_close(list(torch.autograd.grad(loss, list(program.parameters()))), expected)


@ROUTES
@pytest.mark.parametrize(
    ("kind", "is_frozen"), [("LSTM", False), ("GRU", False), ("RNN", True), ("GRUCell", True)]
)
def test_residual_can_be_added_in_place(route, kind, is_frozen):
    module = make_module(kind, **({"batch_first": True} if kind in LAYER_KINDS else {}))
    x = create_random_tensor(4, 2, 3) if kind in LAYER_KINDS else create_random_tensor(4, 3)

    def compute_residual_results(module):
        def add_residual(x):
            total = x * 1
            total += flatten_tensors(module(total))[0]
            return total

        return compute_results(module, x, call=add_residual)

    assert_matches_torch_nn(route, module.requires_grad_(not is_frozen), compute_residual_results)


@ROUTES
def test_initial_state_of_packed_call_can_be_overwritten(route):
    x = create_random_tensor(4, 2, 3)
    initial = create_random_tensor(1, 2, 3).detach()

    def compute_gradients(module):
        h = initial.clone()
        loss = compute_loss(make_call("packed GRU", module)(x, h))
        h.zero_()
        return torch.autograd.grad(loss, list(module.parameters()))

    assert_matches_torch_nn(route, make_module("GRU"), compute_gradients)


@pytest.mark.parametrize("route", ["enable", "accelerate", "quantize"])
@ALL_KINDS
@pytest.mark.parametrize("batch_size", [2, 6000])
def test_outputs_and_gradients_own_resizable_memory(route, kind, batch_size):
    module = make_module(kind).float()
    x = create_random_tensor(4, batch_size, 3, dtype=torch.float32)
    if kind == "packed LSTM":
        x = PackedSequence(
            x.flatten(0, 1).detach().requires_grad_(), torch.tensor([batch_size] * 4)
        )
    elif kind in CELL_KINDS:
        x = x[0].detach().requires_grad_()
    with fastlstm.torch.enable() if route == "enable" else nullcontext():
        if route == "quantize":
            tensors = flatten_tensors(fastlstm.torch.quantize(module, "int8")(x))
        else:
            tensors = compute_results(
                module if route == "enable" else fastlstm.torch.accelerate(module), x
            )
    for tensor in map(torch.Tensor.detach, tensors):
        values = tensor.flatten().clone()
        assert torch.equal(tensor.resize_(2 * len(values))[: len(values)], values)
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_dlpack_declarations_match_pytorch_header():
    fields = {
        "Tensor": (
            "DLTensor",
            "data ndim shape strides byte_offset device_type=device.device_type "
            "type_code=dtype.code bits=dtype.bits lanes=dtype.lanes",
        ),
        "ExchangeApi": (
            "DLPackExchangeAPI",
            "major_version=header.version.major view_tensor=dltensor_from_py_object_no_sync",
        ),
    }
    checks = [
        "sizeof(Tensor) == sizeof(DLTensor)",
        "kMajorVersion == DLPACK_MAJOR_VERSION",
        "int(kCpu) == int(kDLCPU)",
        "int(kFloat) == int(kDLFloat)",
    ]
    for name, (pytorch_name, members) in fields.items():
        for member in members.split():
            member_name = member.split("=")[0]
            pytorch_member_name = member.split("=")[-1]
            offset = f"offsetof({name}, {member_name})"
            checks.append(f"{offset} == offsetof({pytorch_name}, {pytorch_member_name})")
    source = (
        '#include <ATen/dlpack.h>\n#include "python/dlpack.h"\nusing namespace fastlstm::dlpack;\n'
    )
    source += "".join(f"static_assert({check});\n" for check in checks)
    directories = [Path(torch.__file__).with_name("include"), Path(__file__).parents[2] / "csrc"]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-xc++", *(f"-I{d}" for d in directories), "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
