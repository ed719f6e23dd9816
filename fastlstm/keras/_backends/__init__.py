"""The interface between the tensors of each Keras back end and the engine."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, Protocol

import keras

from fastlstm._core.config import Config

_BACKEND_NAMES = ("tensorflow", "jax", "torch")
_EXPORTER_MODULES = (
    "keras.src.export.",
    "tensorflow.python.saved_model.",
    "tensorflow.lite.",
    "tf2onnx.",
    "jax.experimental.jax2tf.",
    "jax._src.export.",
)


class EngineCall[Tensor](NamedTuple):
    config: Config
    x: Tensor  # (B, T, I)
    state: list[Tensor]  # h and any c, each (1, B, H)
    weights: list[Tensor]
    mask: Tensor | None
    return_sequences: bool
    training: bool  # A hint that a backward pass will follow


class Backend(Protocol):
    def has_gpu(self) -> bool: ...

    def can_run(self, cell: keras.Layer) -> bool:
        """Whether the engine can run `cell` in the current tracing and device context."""

    def exclude_from_compilation[Function: Callable[..., object]](
        self, function: Function
    ) -> Function:
        """Wraps a function that calls `run_layer`, if the back end's compiler cannot trace it."""

    def run_layer[Tensor](self, call: EngineCall[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns y, which is unspecified without `return_sequences`, and the final state."""


def get_fallback_reason() -> str | None:
    """Returns why the engine cannot run any layer on this back end, or None if it can."""
    name = keras.backend.backend()
    if name not in _BACKEND_NAMES:
        return f"The back end is {name}, expected one of {', '.join(_BACKEND_NAMES)}."
    return "The back end runs on a GPU, expected a CPU." if get_backend().has_gpu() else None


def get_backend() -> Backend:
    name = f"{__name__}.{keras.backend.backend()}"
    # torch.compile can trace this lookup, but neither import_module nor functools.cache.
    return sys.modules.get(name) or import_module(name)


def is_exporting() -> bool:
    """Whether the current trace is for an exported file, which must run without fastlstm.

    It inspects the call stack, because an exporter traces the same functions as `predict`.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_EXPORTER_MODULES):
        frame = frame.f_back
    return frame is not None
