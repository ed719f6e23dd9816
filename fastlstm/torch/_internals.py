"""All uses of PyTorch's private API. If PyTorch removes one of these names, only compilation fails.

Eager calls have a public substitute for each name. Importing this module does not import Dynamo.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, wraps

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from fastlstm._core.import_hook import call_after_import

_DYNAMO_MODULE = "torch._dynamo"


# ---- The thread-local state of eager calls


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return False
    return True


def _is_any_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _get_fp32_precision(backend: str, operation: str) -> str:
    return str(getattr(getattr(torch.backends, backend), operation).fp32_precision)


def _get_binding[**Parameters, Result](
    name: str, substitute: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    return getattr(torch._C, name, substitute)


has_storage = _get_binding("_has_storage", _has_storage)
is_any_autocast_enabled = _get_binding("_is_any_autocast_enabled", _is_any_autocast_enabled)
get_fp32_precision = _get_binding("_get_fp32_precision_getter", _get_fp32_precision)
is_graph_retained: Callable[[], bool] = getattr(
    torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True
)
disable_functorch: Callable[[], AbstractContextManager[object]] = _get_binding(
    "_DisableFuncTorch", nullcontext
)
get_next_sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", int)

# torch.onnx.export(dynamo=False) uses the JIT tracer.
_is_jit_tracing: Callable[[], bool] = _get_binding("_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_count_dispatch_modes: Callable[[], int] = _get_binding("_len_torch_dispatch_stack", int)
_is_dispatch_key_included: Callable[[object], bool] = _get_binding(
    "_dispatch_tls_is_dispatch_key_included", lambda _: False
)
_get_current_node: Callable[[], Node | None] = _get_binding("_current_autograd_node", lambda: None)

_PRE_DISPATCH_KEY = torch.DispatchKey.PreDispatch
_HAS_TRANSFORM_FLAGS = hasattr(torch._C, "_are_functorch_transforms_active") and hasattr(
    forward_ad, "_current_level"
)


def get_current_sequence_number() -> int:
    """The sequence number of the autograd node that this thread is executing, or 0 if none."""
    node = _get_current_node()
    return 0 if node is None else int(node._sequence_nr())


def is_tracing_operations() -> bool:
    """Whether the JIT tracer or a dispatch mode, including a pre-dispatch mode, is active."""
    return (
        _count_dispatch_modes() > 0
        or _is_dispatch_key_included(_PRE_DISPATCH_KEY)
        or _is_jit_tracing()
    )


def is_transform_active(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a torch.func transform or forward-mode differentiation is active."""
    if _HAS_TRANSFORM_FLAGS:
        return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return any(
        not has_storage(tensor) or forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
        for tensor in tensors
        if tensor is not None
    )


def is_forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


# ---- torch.compile and torch.export


def is_dynamo_imported() -> bool:
    return _DYNAMO_MODULE in sys.modules


def call_after_dynamo_import(callback: Callable[[], object]) -> None:
    call_after_import(_DYNAMO_MODULE, callback)


def make_untracked_view(tensor: Tensor) -> Tensor:
    """Returns a view that autograd does not track as a view."""
    view: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return view


def make_guarded_constant(function: Callable[[], bool]) -> Callable[[], bool]:
    """Wraps a module-level `function`, so that Dynamo constant-folds it and guards its result."""

    def evaluate_and_guard() -> bool:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        module_source = InstructionTranslator.current_tx().import_source(function.__module__)
        result_source = CallFunctionNoArgsSource(AttrSource(module_source, function.__name__))
        install_guard(result_source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return function()

    # Equivalent to torch.compiler.assume_constant_result, which would import Dynamo.
    vars(evaluate_and_guard)["_dynamo_marked_constant"] = True
    return evaluate_and_guard


@cache
def allow_in_dynamo(module_class: type) -> None:
    """Lets Dynamo trace the layers of `module_class`, if Dynamo is ever imported.

    Models test `isinstance(layer, nn.LSTM)` to initialize a layer or to shape its state, so
    fastlstm's layers derive from torch.nn's. Dynamo rejects such instances unless `allow_rnn` is
    set, which is thread-local and makes torch.nn's own layers fail to compile. So it is set only
    while Dynamo wraps an instance of `module_class`.
    """

    def apply_patch() -> None:
        with suppress(ImportError, AttributeError):
            _patch_wrap_module(module_class)

    call_after_dynamo_import(apply_patch)


def _patch_wrap_module(module_class: type) -> None:
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    original_wrap_module = VariableBuilder.wrap_module

    @wraps(original_wrap_module)
    def wrap_module(builder: VariableBuilder, value: nn.Module) -> object:
        if not (isinstance(value, module_class) and isinstance(value, nn.RNNBase)):
            return original_wrap_module(builder, value)
        # Dynamo dereferences `_flat_weight_refs` while tracing and again while building guards,
        # and crashes if a replaced weight was freed in between. So strong references are held for
        # the lifetime of the output graph.
        weights = [reference() for reference in value._flat_weight_refs if reference is not None]
        weakref.finalize(builder.tx.output, weights.clear)
        with config.patch(allow_rnn=True):
            return original_wrap_module(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[method-assign, assignment]
