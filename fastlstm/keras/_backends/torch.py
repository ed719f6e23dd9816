"""Keras on PyTorch, through fastlstm.torch."""

from dataclasses import replace
from functools import lru_cache

import keras
import torch
from keras import ops

from fastlstm._core import runtime
from fastlstm._core.checks.call_checks import join_state
from fastlstm._core.config import Config
from fastlstm.keras._backends import EngineCall
from fastlstm.torch._functional import run_module
from fastlstm.torch._layer_spec import LayerSpec, get_layer_spec
from fastlstm.torch._layouts import BATCH_FIRST


def has_gpu() -> bool:
    return not ops.zeros(()).is_cpu


def can_run(cell: keras.Layer) -> bool:
    # torch.onnx.export(dynamo=False) exports through torch.jit.trace.
    is_exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not is_exporting and bool(cell.kernel.value.is_cpu)


def exclude_from_compilation[Function](function: Function) -> Function:
    """Dynamo cannot trace the construction of a Config or a LayerSpec."""
    if not torch.compiler.is_dynamo_compiling():
        return function
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


def run_layer(call: EngineCall[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    spec = _get_cached_spec(call.config, runtime.isa)
    hx = join_state(call.state)
    y, *final_state = run_module(spec, BATCH_FIRST, call.x, hx, call.weights, mask=call.mask)
    return y, final_state


@lru_cache(maxsize=256)
def _get_cached_spec(config: Config, isa: str) -> LayerSpec:
    """`isa` is used only as part of the cache key."""
    return get_layer_spec(replace(config, batch_first=False), training=False)
