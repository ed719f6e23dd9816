"""Concatenates a sublayer's input and recurrent weights into one matrix."""

import numpy as np

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config

# A GRU with reset_after has the column blocks r, z, n from x, n from h. These are the indices of
# the block that is zero in each matrix.
_ZERO_BLOCK_INDICES = {"ih": 3, "hh": 2}


def fuse_weights(
    config: Config, arrays: dict[str, Array], layer: int, direction: int
) -> tuple[Array, Array]:
    """Returns the fused matrix and the fused bias."""
    layer_index = scalar_checks.validate_layer_index(layer, config.num_layers)
    direction = scalar_checks.validate_integer("direction", direction, 0, config.directions - 1)
    if config.layer_norm:
        raise ValueError(
            f"fused_weights requires layer_norm=False, but layer_norm={config.layer_norm!r}: W_ih "
            "x and W_hh h are normalized separately."
        )
    _, _, suffix = list(config.iter_sublayers())[layer_index * config.directions + direction]
    input_matrix = _build_augmented_matrix(config, arrays, "ih", suffix)
    recurrent_matrix = _build_augmented_matrix(config, arrays, "hh", suffix)
    weight = np.vstack([input_matrix[:-1], recurrent_matrix[:-1]])
    return weight, input_matrix[-1] + recurrent_matrix[-1]


def _build_augmented_matrix(
    config: Config, arrays: dict[str, Array], connection: str, suffix: str
) -> Array:
    """Returns the transposed weight of "ih" or "hh", with the bias as its last row."""
    weight = arrays[f"weight_{connection}{suffix}"]
    bias = arrays.get(f"bias_{connection}{suffix}", np.zeros(len(weight), weight.dtype))
    matrix = np.vstack([weight.T, bias])
    if config.cell == "GRU" and config.reset_after:
        start_column = _ZERO_BLOCK_INDICES[connection] * config.hidden_size
        return np.insert(matrix, [start_column] * config.hidden_size, 0, axis=1)
    return matrix
