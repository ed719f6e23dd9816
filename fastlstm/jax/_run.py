"""`fastlstm.jax.run`, which validates and converts arguments that may be traced."""

from collections.abc import Mapping
from functools import lru_cache
from typing import cast

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from fastlstm._core import runtime
from fastlstm._core.checks import array_checks, call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.config import Config
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.module import compare_names
from fastlstm._core.native import get_parameter_shapes
from fastlstm.jax import _primitive
from fastlstm.jax._calls import Operands, StaticArguments

type State = jax.Array | tuple[jax.Array, jax.Array]

_get_cached_parameter_shapes = lru_cache(maxsize=256)(get_parameter_shapes)


def run(
    layer: Recurrent | Config,
    params: Mapping[str, ArrayLike],
    x: ArrayLike,
    state: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    return_sequences: bool = True,
    key: jax.Array | None = None,
) -> tuple[jax.Array, State]:
    """Computes `layer(x, state, ...)` with the weights `params`, as a JAX function.

    Supports jit, grad, vmap, scan and checkpoint, on the CPU.

    Args:
        layer: An LSTM, a GRU or an RNN of fastlstm, or its `config`. Its own weights are not used.
        params: Arrays with the keys of `layer.params`. They are differentiable, as are x and
            `state`. An `nnx.Variable` is accepted for each array, and for the whole dict.
        key: A PRNG key, which enables training mode and seeds the masks of dropout and zoneout.
    """
    config = _get_config(layer)
    params = _unwrap_variable(params)
    state = _unwrap_variable(state)
    lengths = _unwrap_variable(lengths)
    mask = _unwrap_variable(mask)
    reset = _unwrap_variable(reset)
    key = _unwrap_variable(key)
    x_array = _as_real_array("x", x)
    call_checks.check_input_shape(config, x_array)
    axes = Axes.from_shape(config, x_array.shape)
    state_parts = call_checks.read_state_parts(config, axes, state, "state", _as_real_array)
    h, *c = (jnp.asarray(part, config.dtype) for part in state_parts)
    operands = Operands(
        x=jnp.asarray(x_array, config.dtype),
        h=h,
        c=c[0] if c else None,
        lengths=None if lengths is None else _convert_lengths(lengths, axes),
        mask=None if mask is None else _convert_mask("mask", mask, axes),
        reset=None if reset is None else _convert_mask("reset", reset, axes),
        seed=None if key is None or not config.is_random else jax.random.bits(key, (2,), "uint32"),
        weights=_convert_weights(config, params),
    )
    last_only = not scalar_checks.validate_bool("return_sequences", return_sequences)
    y, h, final_c = _primitive.run_primitive(
        StaticArguments(config, runtime.isa, last_only), operands
    )
    return y, h if final_c is None else (h, final_c)


def _get_config(layer: object) -> Config:
    config = layer.config if isinstance(layer, Recurrent) else layer
    if not isinstance(config, Config):
        raise TypeError(
            f"layer is a {type(layer).__name__}, expected an LSTM, a GRU or an RNN of fastlstm."
        )
    if jax.dtypes.canonicalize_dtype(config.dtype) != config.dtype:
        raise ValueError(
            f"layer has dtype {config.dtype}, but JAX's 64-bit mode is disabled. "
            'Call jax.config.update("jax_enable_x64", True), or create the layer in float32.'
        )
    return config


def _unwrap_variable[Value](value: Value) -> Value:
    """Returns the value of a Flax NNX or Keras variable, which NumPy cannot read while traced.

    The annotation treats a variable as having the type of its value, as `run`'s signature does.
    """
    if isinstance(value, jax.Array) and not isinstance(value, jax.Ref):
        return value
    unwrapped: Value = value
    if hasattr(value, "get_value"):  # In NNX, the value may be a dict or a tuple of arrays.
        unwrapped = _unwrap_variable(value.get_value())
    elif isinstance(value, jax.Ref):
        unwrapped = value[...]
    elif hasattr(value, "__jax_array__"):
        unwrapped = value.__jax_array__()
    return unwrapped


def _as_real_array(name: str, value: object) -> Array:
    """Passes a JAX array through unconverted. The shared checks read only its shape."""
    value = _unwrap_variable(value)
    if not isinstance(value, jax.Array):
        return array_checks.as_real_array(name, value)
    if jnp.iscomplexobj(value):
        raise TypeError(f"{name} has dtype {value.dtype}, expected real numbers.")
    return cast(Array, value)


def _convert_weights(config: Config, params: object) -> tuple[jax.Array, ...]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params is a {type(params).__name__}, expected a dict like layer.params.")
    shapes = _get_cached_parameter_shapes(config)
    compare_names(shapes, params, argument_name="params")
    weights = []
    for name, shape in shapes.items():
        weight = _as_real_array(name, params[name])
        array_checks.check_shape(name, weight, shape, "")
        weights.append(jnp.asarray(weight, config.dtype))
    return tuple(weights)


def _convert_lengths(value: object, axes: Axes) -> jax.Array:
    """Validates concrete lengths. The engine validates traced ones at run time."""
    if not isinstance(value, jax.core.Tracer):
        return jnp.asarray(call_checks.check_steps(axes, value, None, None).lengths, "int32")
    if value.dtype == bool:
        raise TypeError("lengths has dtype bool, expected integers.")
    lengths = value if axes.is_batched else jnp.atleast_1d(value)
    array_checks.check_shape("lengths", cast(Array, lengths), (axes.batch_size,), "batch")
    int32_lengths = lengths.astype("int32")
    # A value that the cast changes, such as 1.5 or 2**32 + 1, becomes -1, which the engine rejects.
    return jnp.where(int32_lengths == lengths, int32_lengths, -1)


def _convert_mask(name: str, value: object, axes: Axes) -> jax.Array:
    is_traced = isinstance(value, jax.core.Tracer)
    mask = cast(Array, value) if is_traced else array_checks.as_bool_array(name, value)
    array_checks.check_shape(name, mask, axes.shape, axes.names)
    return jnp.asarray(mask, bool)
