"""Keras on JAX, through fastlstm.jax."""

import jax
import keras

from fastlstm._core import runtime
from fastlstm.jax import _primitive
from fastlstm.jax._calls import Operands, StaticArguments
from fastlstm.keras._backends import EngineCall, is_exporting


def has_gpu() -> bool:
    return jax.default_backend() != "cpu"


def can_run(cell: keras.Layer) -> bool:
    has_dtype = jax.dtypes.canonicalize_dtype(cell.compute_dtype) == cell.compute_dtype
    return bool(has_dtype) and not is_exporting()


def exclude_from_compilation[Function](function: Function) -> Function:
    return function


def run_layer(call: EngineCall[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
    h, c, *_ = *call.state, None
    operands = Operands(call.x, h, c, None, call.mask, None, None, tuple(call.weights))
    y, *final_state = _primitive.run_primitive(
        StaticArguments(call.config, runtime.isa, not call.return_sequences), operands
    )
    return y, final_state[: len(call.state)]
