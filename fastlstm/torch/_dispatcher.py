"""Overrides ATen's recurrent operators in PyTorch's dispatcher, so that no module has to change."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastlstm._core import runtime
from fastlstm._core.checks import scalar_checks
from fastlstm._core.config import Config
from fastlstm.torch import _aten_operators, _functional, _internals, _recomputation
from fastlstm.torch._arguments import get_final_state
from fastlstm.torch._aten_operators import Operator, OperatorCall, OperatorResult, get_aten_kernel
from fastlstm.torch._layer_spec import LayerSpec, get_layer_spec
from fastlstm.torch._layouts import BATCH_FIRST, ONE_STEP, PADDED, PackedLayout

ON_ENGINE = "on the engine"
# While `enable` is active, each is called with the outcome of each call: ON_ENGINE, or the
# fallback reason.
observers: list[Callable[[str], object]] = []

# The key of PyTorch's own kernels. With a kernel for the CPU key alone, export would no longer
# decompose the operators.
_DISPATCH_KEY = "CompositeImplicitAutograd"

# Fallback reasons, in addition to those of `_functional`
_CHECKPOINT_REASON = "a checkpoint whose forward pass was not on the engine"
_UNSUPPORTED_REASON = "shapes or options that the engine does not support"


@dataclass(eq=False)
class _Scope:
    """The result of one `enable` call. The most recent active scope applies to all threads."""

    precision: str | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception_info: object) -> None:
        with _lock:
            _set_active_scopes([scope for scope in _active_scopes if scope is not self])


_active_scopes: list[_Scope] = []  # Replaced and never mutated, so kernels read it without `_lock`.
_libraries: list[torch.library.Library] = []  # Destroying one unregisters its kernels.
_lock = threading.RLock()
_dropout_log = _recomputation.DropoutCallLog[_Scope]()


def enable(precision: Literal["int16", "int8"] | None = None) -> AbstractContextManager[None]:
    """Run the recurrent modules of torch.nn on the engine, in all threads, until `disable`.

    No object is modified, so this also applies to subclasses and to modules created later. Calls
    that the engine does not support fall back to PyTorch's kernels. As a context manager, it is
    active until the end of the `with` block.
    """
    global _dropout_log
    scope = _Scope(scalar_checks.validate_choice("precision", precision, [None, "int16", "int8"]))
    with _lock:
        _install_dynamo_import_hook()
        if not _libraries:
            _dropout_log = _recomputation.DropoutCallLog()
            _register_kernels()
        _set_active_scopes([*_active_scopes, scope])
    return scope


def disable() -> None:
    """Undo `enable`."""
    with _lock:
        _set_active_scopes([])


def _set_active_scopes(scopes: list[_Scope]) -> None:
    global _active_scopes
    _active_scopes = scopes
    # The kernels stay registered if another thread may be executing one, or if a checkpoint may
    # need the engine's dropout masks again. They then redispatch all other calls.
    if not scopes and threading.active_count() == 1 and not _dropout_log.has_engine_calls:
        _libraries.clear()


def _register_kernels() -> None:
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for operator in _aten_operators.iterate_operators():
        get_aten_kernel(operator.name)  # Caches PyTorch's kernel before it is overridden.
        kernel = partial(_dispatch_call, operator)
        if _internals.is_dynamo_imported():  # Dynamo would trace the kernel after a graph break.
            kernel = torch.compiler.disable(kernel)  # type: ignore[no-untyped-call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(  # type: ignore[no-untyped-call]
                operator.name, kernel, _DISPATCH_KEY, with_keyset=True, allow_override=True
            )
    _libraries.append(library)


@cache
def _install_dynamo_import_hook() -> None:
    def reregister_kernels() -> None:
        if _libraries:
            _register_kernels()

    _internals.call_after_dynamo_import(reregister_kernels)


def _dispatch_call(
    operator: Operator, keyset: torch.DispatchKeySet, *arguments: object
) -> OperatorResult:
    """The registered kernel: runs the call on the engine, or else on PyTorch's kernel."""
    call = operator.parse_arguments(*arguments)
    scopes = _active_scopes
    scope = scopes[-1] if scopes else None
    if call.training and call.dropout and call.num_layers > 1:
        result = _try_engine_with_dropout(operator, call, scope)
    else:
        result = _try_engine(operator, call, scope)
    if scope:
        for observer in observers:
            observer(result if isinstance(result, str) else ON_ENGINE)
    if isinstance(result, str):
        return get_aten_kernel(operator.name).call_boxed(keyset, *arguments)
    if _functional.is_cpu_autocast_enabled():
        return _aten_operators.cast_to_autocast_dtypes(result, operator, call, keyset, arguments)
    return result


def _try_engine_with_dropout(
    operator: Operator, call: OperatorCall, scope: _Scope | None
) -> OperatorResult | str:
    """Like `_try_engine`, but a checkpoint's recomputation uses the original call's scope."""
    rng_hash = _recomputation.hash_rng_state()
    if not _recomputation.is_recomputing():
        result = _try_engine(operator, call, scope)
        _dropout_log.record_call(rng_hash, None if isinstance(result, str) else scope)
        return result
    original_scope = _dropout_log.find_scope(rng_hash, default=scope)
    result = _try_engine(operator, call, original_scope)
    if original_scope and isinstance(result, str):
        raise RuntimeError(
            "A checkpoint cannot reproduce the engine's dropout masks, because its backward pass "
            f"runs with {result}, and its forward pass did not."
        )
    return result


def _try_engine(
    operator: Operator, call: OperatorCall, scope: _Scope | None
) -> OperatorResult | str:
    """Returns the operator's result, or the fallback reason."""
    if scope is None:  # Observers see this reason only during a recomputation.
        return _CHECKPOINT_REASON
    try:
        return _route_call(operator, call, scope.precision)
    except ValueError, IndexError:  # PyTorch's kernel raises its own error, or supports the call.
        return _UNSUPPORTED_REASON


def _route_call(
    operator: Operator, call: OperatorCall, precision: str | None
) -> OperatorResult | str:
    weights = call.weights
    x, state, fallback_reason = _functional.prepare_inputs(
        _functional.DISPATCHER_POLICY, call.x, call.state, weights, weights[0].dtype
    )
    if fallback_reason is not None:
        return fallback_reason
    if x.dim() != operator.input_rank or not x.numel():
        return _UNSUPPORTED_REASON
    spec = _get_operator_spec(
        runtime.isa,
        operator.cell,
        operator.activations,
        precision,
        x.shape[-1],
        state[0].shape[-1],
        state[-1].shape[-1],
        call.bias,
        call.num_layers,
        call.dropout,
        call.training,
        call.bidirectional,
    )
    if len(state) != len(spec.state_widths) or len(weights) != len(spec.weight_names):
        return _UNSUPPORTED_REASON
    if operator.is_cell:
        outputs = _functional.run_native(spec, ONE_STEP, x, state, weights, None, None, None)
        return get_final_state(outputs)
    layout = BATCH_FIRST if call.batch_first else PADDED
    lengths = None
    if call.batch_sizes is not None:
        if not _is_valid_packing(call.batch_sizes):
            return _UNSUPPORTED_REASON
        layout = PackedLayout(PackedSequence(x, call.batch_sizes), spec.config)
        lengths = layout.lengths
    return tuple(_functional.run_native(spec, layout, x, state, weights, lengths, None, None))


def _is_valid_packing(batch_sizes: Tensor) -> bool:
    """Whether `batch_sizes` is a positive, non-increasing vector."""
    return not (batch_sizes.dim() != 1 or batch_sizes[-1] < 1 or (batch_sizes.diff() > 0).any())


@lru_cache(maxsize=256)
def _get_operator_spec(
    isa: str,
    cell: str,
    activations: tuple[str, ...],
    precision: str | None,
    input_size: int,
    output_size: int,
    hidden_size: int,
    bias: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> LayerSpec:
    """`isa` is only part of the cache key."""
    config = Config(
        cell,
        input_size,
        hidden_size,
        num_layers,
        bias=bias,
        dropout=dropout if num_layers > 1 else 0,
        bidirectional=bidirectional,
        proj_size=output_size if output_size != hidden_size else 0,
        activations=activations,  # type: ignore[arg-type]
        precision=precision,
    )
    return get_layer_spec(config, training)
