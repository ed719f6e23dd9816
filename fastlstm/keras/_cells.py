"""Converts the options and weights of a live Keras layer to the engine's."""

from functools import lru_cache

import keras
from keras import ops

from fastlstm._core.activation_names import ActivationLike
from fastlstm._core.config import Config
from fastlstm._keras_semantics import cells
from fastlstm._keras_semantics.tensor_outputs import Tensor

# The cell class of each supported layer class.
CELL_CLASSES = {
    keras.layers.LSTM: keras.layers.LSTMCell,
    keras.layers.GRU: keras.layers.GRUCell,
    keras.layers.SimpleRNN: keras.layers.SimpleRNNCell,
}
ENGINE_DTYPES = ("float32", "float64")

_CELL_KINDS = {cell: cells.CELL_KINDS[layer.__name__] for layer, cell in CELL_CLASSES.items()}
_get_cached_config = lru_cache(maxsize=256)(Config)


def get_fallback_reason(layer: keras.layers.RNN) -> str | None:
    """Returns why the engine cannot run `layer`, or None if it can."""
    base_class = next(base for base in CELL_CLASSES if isinstance(layer, base))
    if type(layer).inner_loop is not base_class.inner_loop:
        return (
            f"{type(layer).__name__} overrides inner_loop, expected "
            f"{base_class.__name__}.inner_loop."
        )
    if type(layer.cell) is not (cell_class := CELL_CLASSES[base_class]):
        return f"cell is a {type(layer.cell).__name__}, expected Keras's {cell_class.__name__}."
    for dtype in (layer.compute_dtype, layer.cell.compute_dtype):
        if dtype not in ENGINE_DTYPES:
            return (
                f"compute_dtype is {dtype}, expected float32 or float64. "
                "Use float32 with precision='int16'."
            )
    options = cells.get_activation_options(get_cell_kind(layer.cell))
    for option, activation in zip(options, _convert_activations(layer.cell), strict=True):
        if activation is None:
            return (
                f"{option} is {getattr(layer.cell, option)!r:.60}, expected one of Keras's "
                f"{', '.join(cells.ACTIVATIONS)}."
            )
    return None


def get_cell_kind(cell: keras.Layer) -> str:
    return _CELL_KINDS[type(cell)]


def get_block_input_size(cell: keras.Layer) -> int:
    """Returns input_size under `gate_masks`, where each gate has a separate x and mask of h."""
    return cells.count_gates(get_cell_kind(cell)) * int(cell.kernel.shape[0] + cell.units)


def get_config(layer: keras.layers.RNN, precision: str | None, gate_masks: bool) -> Config:
    cell = layer.cell
    input_size = get_block_input_size(cell) if gate_masks else cell.kernel.shape[0]
    return _get_cached_config(
        get_cell_kind(cell),
        input_size,
        cell.units,
        bias=cell.use_bias,
        batch_first=True,
        reverse=layer.go_backwards,
        reset_after=getattr(cell, "reset_after", True),
        activations=_convert_activations(cell),
        gate_masks=gate_masks,
        dtype=cell.compute_dtype,
        precision=precision if cell.compute_dtype == "float32" else None,
    )


def convert_weights(cell: keras.Layer) -> list[Tensor]:
    """Returns weight_ih, weight_hh and any biases as differentiable functions of the variables."""
    weights = [ops.transpose(cell.kernel), ops.transpose(cell.recurrent_kernel)]
    if cell.use_bias:
        weights += cells.split_bias(ops.convert_to_tensor(cell.bias), ops)
    kind = get_cell_kind(cell)
    return [cells.reorder_weight(weight, kind, ops) for weight in weights]


def _convert_activations(cell: keras.Layer) -> tuple[ActivationLike | None, ...]:
    options = cells.get_activation_options(get_cell_kind(cell))
    return tuple([_convert_activation(getattr(cell, option)) for option in options])


def _convert_activation(function: object) -> ActivationLike | None:
    """Compares by identity, because a custom function may have the name of a built-in one."""
    name = getattr(function, "__name__", "")
    is_built_in = getattr(keras.activations, name, None) is function
    return cells.ACTIVATIONS.get(name) if is_built_in else None
