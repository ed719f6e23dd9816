"""ATen's recurrent operators: their arguments, and their output dtypes under CPU autocast."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

type OperatorResult = Tensor | tuple[Tensor, ...]


class OperatorCall(NamedTuple):
    """The parsed arguments of any recurrent operator."""

    x: Tensor
    state: Sequence[Tensor]
    weights: Sequence[Tensor]
    bias: bool
    num_layers: int = 1
    dropout: float = 0.0
    training: bool = False
    bidirectional: bool = False
    batch_first: bool = False
    batch_sizes: Tensor | None = None  # Set only for packed input


class Operator(NamedTuple):
    name: str  # With its overload, such as "lstm.input"
    cell: str  # As in Config
    activations: tuple[str, ...]
    is_cell: bool
    input_rank: int  # Of x
    parse_arguments: Callable[..., OperatorCall]


class Kernel(Protocol):
    """The result of `torch.library.get_kernel`."""

    def call_boxed(self, keyset: torch.DispatchKeySet, *arguments: object) -> OperatorResult: ...


# `cell` and `activations` for each prefix of an operator's name
_CELL_CONFIGS = {
    "lstm": ("LSTM", ()),
    "gru": ("GRU", ()),
    "rnn_tanh": ("RNN", ()),
    "rnn_relu": ("RNN", ("relu",)),
}

_autocast_dtype_cache: dict[Hashable, list[torch.dtype]] = {}


def iterate_operators() -> Iterator[Operator]:
    for prefix, (cell, activations) in _CELL_CONFIGS.items():
        for suffix, input_rank, parser in (
            (".input", 3, _parse_padded_arguments),
            (".data", 2, _parse_packed_arguments),
            ("_cell", 2, _parse_cell_arguments),
        ):
            is_cell = suffix == "_cell"
            yield Operator(prefix + suffix, cell, activations, is_cell, input_rank, parser)


@cache
def get_aten_kernel(operator_name: str) -> Kernel:
    """The cache retains PyTorch's kernel, provided that the first call precedes the override."""
    return torch.library.get_kernel(f"aten::{operator_name}", "CPU")


def _parse_padded_arguments(
    x: Tensor,
    hx: Tensor | list[Tensor],
    weights: list[Tensor],
    bias: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> OperatorCall:
    return OperatorCall(
        x, _as_tuple(hx), weights, bias, num_layers, dropout, training, bidirectional, batch_first
    )


def _parse_packed_arguments(
    x: Tensor,
    batch_sizes: Tensor,
    hx: Tensor | list[Tensor],
    weights: list[Tensor],
    bias: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> OperatorCall:
    options = (bias, num_layers, dropout, training, bidirectional)
    return OperatorCall(x, _as_tuple(hx), weights, *options, batch_sizes=batch_sizes)


def _parse_cell_arguments(
    x: Tensor, hx: Tensor | list[Tensor], *optional_weights: Tensor | None
) -> OperatorCall:
    weights = [weight for weight in optional_weights if weight is not None]
    return OperatorCall(x, _as_tuple(hx), weights, len(weights) > 2)


def cast_to_autocast_dtypes(
    result: OperatorResult,
    operator: Operator,
    call: OperatorCall,
    keyset: torch.DispatchKeySet,
    arguments: Sequence[object],
) -> OperatorResult:
    """Casts `result` to the dtypes that PyTorch's kernel returns for `arguments` under autocast.

    They depend on the cell, on the dtypes of x and the state, and on whether oneDNN supports the
    call on this CPU. So the kernel is probed once for each combination, with at most three tokens.
    """
    outputs = _as_tuple(result)
    autocast_dtype = torch.get_autocast_dtype("cpu")
    probe_batch_sizes = None
    if call.batch_sizes is not None:  # oneDNN supports packed input only if all lengths are equal.
        probe_batch_sizes = (1,) if call.batch_sizes[0] == call.batch_sizes[-1] else (2, 1)
    has_projection = call.state[0].shape != call.state[-1].shape
    cache_key = (
        operator.name,
        autocast_dtype,
        probe_batch_sizes,
        *(tensor.dtype for tensor in (outputs[0], call.x, *call.state)),
        has_projection,
        torch.backends.mkldnn.enabled,
        torch.is_grad_enabled(),
    )
    if cache_key not in _autocast_dtype_cache:
        try:
            probe_arguments = _make_probe_arguments(call, probe_batch_sizes, arguments)
            probe_result = get_aten_kernel(operator.name).call_boxed(keyset, *probe_arguments)
            dtypes = [output.dtype for output in _as_tuple(probe_result)]
        except RuntimeError:  # ATen selects oneDNN even if this CPU lacks `autocast_dtype`.
            is_float32 = outputs[0].dtype == torch.float32
            dtypes = [autocast_dtype if is_float32 else torch.float64] * len(outputs)
        _autocast_dtype_cache[cache_key] = dtypes
    converted = tuple(map(Tensor.to, outputs, _autocast_dtype_cache[cache_key], strict=True))
    return converted[0] if isinstance(result, Tensor) else converted


def _make_probe_arguments(
    call: OperatorCall, batch_sizes: Sequence[int] | None, arguments: Sequence[object]
) -> list[object]:
    """Returns minimal arguments, with which the operator builds no graph and draws no masks."""
    x = call.x.detach()
    if batch_sizes and call.batch_sizes is not None:
        inputs = [x[: sum(batch_sizes)], call.batch_sizes.new_tensor(batch_sizes)]
    else:
        inputs = [x[:1, :1] if x.dim() == 3 else x[:1]]
    batch_size = batch_sizes[0] if batch_sizes else 1
    state = [part.detach()[..., :batch_size, :] for part in call.state]
    hx = state if len(state) == 2 else state[0]
    return [*inputs, hx, *map(_make_probe_argument, arguments[len(inputs) + 1 :])]


def _make_probe_argument(argument: object) -> object:
    """Detaches weights, and sets `dropout`, the only argument of type float, to 0."""
    if isinstance(argument, list):
        return [tensor.detach() for tensor in argument]
    if isinstance(argument, Tensor):
        return argument.detach()
    return 0.0 if isinstance(argument, float) else argument


def _as_tuple(value: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(value)
