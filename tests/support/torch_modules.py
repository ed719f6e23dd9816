"""Creates, runs and compares the modules of fastlstm.torch. Importing this requires PyTorch."""

import io
import warnings
from collections import Counter

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.flop_counter import FlopCounterMode

import fastlstm.torch
from fastlstm.torch._dispatcher import observers
from tests.support.problems import join_state, split_state

LAYER_KINDS = ["LSTM", "GRU", "RNN"]
CELL_KINDS = ["LSTMCell", "GRUCell", "RNNCell"]

dispatch_counts = Counter()  # Calls of the kernels that `enable` registers, by outcome
observers.append(lambda outcome: dispatch_counts.update([outcome]))


def create_module_pair(kind, *arguments, dtype=torch.float64, **keywords):
    """Returns the fastlstm.torch module and the torch.nn module, with equal initial weights."""
    modules = []
    for package in (fastlstm.torch, torch.nn):
        torch.manual_seed(0)
        modules.append(getattr(package, kind)(*arguments, dtype=dtype, **keywords))
    return modules


def create_random_tensor(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def flatten_tensors(nested):
    if isinstance(nested, PackedSequence):
        return [nested.data]
    if isinstance(nested, tuple | list):
        return [leaf for item in nested for leaf in flatten_tensors(item)]
    return [] if nested is None else [nested]


def compute_loss(outputs):
    """Returns a weighted sum of the outputs, with a distinct, deterministic weight per element."""
    return sum(
        (leaf * torch.arange(leaf.numel()).cos().view(leaf.shape).to(leaf)).sum()
        for leaf in flatten_tensors(outputs)
    )


def compute_results(module, *inputs, call=None, **keywords):
    """Returns the outputs, then the gradients of the inputs and of the parameters."""
    outputs = (module if call is None else call)(*inputs, **keywords)
    differentiable_inputs = [
        tensor
        for tensor in (*flatten_tensors(inputs), *module.parameters())
        if tensor.requires_grad
    ]
    return [
        *flatten_tensors(outputs),
        *torch.autograd.grad(compute_loss(outputs), differentiable_inputs),
    ]


def assert_tensors_close(actual, expected, tolerance=1e-11):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_tensors_equal(actual, expected):
    assert_tensors_close(actual, expected, 0)


def convert_to_module(layer):
    """Returns a module with the options and weights of a NumPy layer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        arguments = layer.config.get_arguments() | {"dtype": getattr(torch, layer.config.dtype)}
        module = getattr(fastlstm.torch, layer.config.cell)(**arguments)
    module.load_state_dict(
        {name: torch.tensor(weight) for name, weight in layer.state_dict().items()}
    )
    return module


def train_module(problem, module, call=None, *, create_graph=False):
    """Returns the same results as `Problem.train`, except step_norms."""
    device = next(module.parameters()).device

    def to_tensor(array):
        return torch.tensor(array, device=device, requires_grad=True)

    x = to_tensor(problem.x)
    state = [to_tensor(part) for part in split_state(problem.state)]
    keywords = {
        name: torch.tensor(value)
        for name, value in problem.keywords.items()
        if name != "return_sequences"
    }
    outputs = flatten_tensors((module if call is None else call)(x, join_state(state), **keywords))
    gradients = torch.autograd.grad(
        outputs,
        [x, *state, *module.parameters()],
        [to_tensor(gradient) for gradient in (problem.dy, *split_state(problem.dstate))],
        create_graph=create_graph,
        materialize_grads=True,
    )
    state_names = "hc"[: len(state)]
    names = ["y", *state_names, "dx", *("d" + name for name in state_names), *problem.layer.params]
    values = [np.array(value.detach().cpu().numpy()) for value in (*outputs, *gradients)]
    return dict(zip(names, values, strict=True))


def returns_sequences(problem):
    """Filters out return_sequences=False, which the modules do not support."""
    return problem.keywords["return_sequences"]


def force_fallback(module):
    """Returns a function that calls `module` under a dispatch mode, which disables the engine."""

    def call(*arguments, **keywords):
        with FlopCounterMode(display=False):
            return module(*arguments, **keywords)

    return call


def uses_engine(module):
    y = flatten_tensors(module(create_random_tensor(2, module.input_size)))[0]
    return "Recurrent" in y.grad_fn.name()


def compile_module(module, **options):
    return torch.compile(module, **{"fullgraph": True, "backend": "aot_eager", **options})


def wrap_compiled(module, x=None):
    """Compiles with empty caches. `x` is unused: other wrappers need an example input."""
    torch.compiler.reset()
    return compile_module(module)


def save_to_buffer(value):
    """Returns the output of `torch.save` as a file object at offset 0."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer
