"""Quantizes a weight matrix to the lowest precision whose estimated error is within its bound.

The engine bounds the quantization error of the input itself, per token. docs/quantization.md
specifies both rules.
"""

from typing import NamedTuple

import numpy as np

import _fastlstm
from _fastlstm import INT16_BLOCK_SIZE, MAX_INT16_BLOCK_NORM
from fastlstm._core.checks.array_checks import Array

BIT_COUNTS = {"int8": 8, "int16": 16}
# A matrix with more columns is quantized for its smaller size, even if its GEMM is no faster.
_MAX_UNQUANTIZED_COLUMN_COUNT = 40
# The RMS of h in a trained layer is below this value, since most gates are well below 1.
_ASSUMED_H_RMS = 1 / 3
# The max ratio of the relative error of an LSTM's output to that of its pre-activations
_ERROR_AMPLIFICATION = 2
# Keeps a Gram matrix invertible if columns are zero or linearly dependent.
_RIDGE_PENALTY = 1e-3
_MIN_SCALE = np.finfo(np.float32).tiny


class QuantizedWeight(NamedTuple):
    """Element (r, k) of the matrix is row_scales[r] * integers[r, k] * smoothing_scales[k]."""

    integers: Array
    row_scales: Array
    smoothing_scales: Array


def quantize_matrix(
    weight: Array, requested_precision: str, input_bias: Array | None
) -> QuantizedWeight | None:
    """Falls back to a higher precision if the error exceeds its bound. None means float32.

    `input_bias` is the bias if `weight` multiplies the first layer's input, and None if it
    multiplies a hidden state.
    """
    row_count, column_count = weight.shape
    is_narrow = column_count <= _MAX_UNQUANTIZED_COLUMN_COUNT
    if is_narrow and not _fastlstm.should_quantize(column_count, row_count):
        return None
    weight = weight.astype(np.float64)
    smoothing_scales = np.maximum(_compute_rms(weight, axis=0), _MIN_SCALE).astype(np.float32)
    smoothed = weight / smoothing_scales
    for precision, compute_scales in _QUANTIZERS:
        if BIT_COUNTS[precision] < BIT_COUNTS[requested_precision]:
            continue
        row_scales = np.maximum(compute_scales(smoothed), _MIN_SCALE).astype(np.float32)
        integers = np.rint(smoothed / row_scales[:, None]).astype(precision)
        # The RMS error of a pre-activation is its row's error times the smoothed token's norm.
        row_errors = _compute_rms(integers * row_scales[:, None] - smoothed, axis=1)
        if input_bias is None:
            token_norm = _ASSUMED_H_RMS * np.linalg.norm(smoothing_scales.astype(np.float64))
            error = token_norm * row_errors.max()
        else:
            error = _ERROR_AMPLIFICATION * max(
                _estimate_max_row_error(smoothed, row_errors),
                _estimate_offset_error(smoothed, row_errors, input_bias, precision),
            )
        if error <= _fastlstm.get_max_relative_error(BIT_COUNTS[requested_precision]):
            return QuantizedWeight(integers, row_scales, smoothing_scales)
    return None


def _estimate_max_row_error(smoothed: Array, row_errors: Array) -> float:
    """The error is relative to the median row's RMS, since the input's magnitude is unknown."""
    row_rms = _compute_rms(smoothed, axis=1)
    return float(row_errors.max() / np.median(row_rms[row_rms > 0])) if row_rms.any() else 0.0


def _estimate_offset_error(
    smoothed: Array, row_errors: Array, bias: Array, precision: str
) -> float:
    """Returns the pre-activations' relative error if `bias` cancels large feature means.

    A feature such as a year or a pressure contributes large terms. The bias cancels these terms,
    but not their quantization errors.
    """
    row_count, column_count = smoothed.shape
    # The norm of the smoothed token that consists of the feature means
    offset_norm = _compute_rms(_project_onto_columns(smoothed, bias))
    weight_error = offset_norm * _compute_rms(row_errors)
    # In the worst case, one feature accounts for the whole norm. The engine's residual pass limits
    # the error to the quantization tolerance.
    bit_count = BIT_COUNTS[precision]
    input_scale = offset_norm / _fastlstm.get_max_quantized_value(bit_count)
    input_error = min(
        float(input_scale * np.sqrt(column_count / 12)),
        _fastlstm.get_quantization_tolerance(bit_count),
    )
    # A lower bound for standardized input and the common weight initializers
    preactivation_std = min(1, np.sqrt(column_count / row_count))
    return float(np.hypot(weight_error, input_error) / preactivation_std)


def _project_onto_columns(matrix: Array, bias: Array) -> Array:
    """Returns the component of `bias` in the column space, which an input can cancel."""
    row_count, column_count = matrix.shape
    bias = np.broadcast_to(bias, row_count).astype(np.float64)
    if column_count >= row_count:
        return bias
    gram_matrix = matrix.T @ matrix + _RIDGE_PENALTY * np.eye(column_count)
    return np.asarray(matrix @ np.linalg.solve(gram_matrix, matrix.T @ bias))


def _compute_bounded_int8_scales(smoothed: Array) -> Array:
    """With these scales, the GEMM runs in int8 even on a CPU without VNNI."""
    min_scales = np.maximum(_fastlstm.compute_min_int8_scales(smoothed), _MIN_SCALE)
    # With the absmax at an integer, weights of equal magnitude have no rounding error.
    absmax = np.abs(smoothed).max(axis=1)
    return np.asarray(absmax / np.maximum(np.floor(absmax / min_scales), 1))


def _compute_int8_scales(smoothed: Array) -> Array:
    return np.asarray(np.abs(smoothed).max(axis=1) / _fastlstm.get_max_quantized_value(8))


def _compute_int16_scales(smoothed: Array) -> Array:
    absmax_scales = np.abs(smoothed).max(axis=1) / _fastlstm.get_max_quantized_value(16)
    # Rounding adds up to 0.5 per element, and so up to sqrt(INT16_BLOCK_SIZE) / 2 to a norm.
    norm_limit = MAX_INT16_BLOCK_NORM - 1 - np.sqrt(INT16_BLOCK_SIZE) / 2
    return np.asarray(np.maximum(absmax_scales, _compute_max_block_norms(smoothed) / norm_limit))


# From the fastest to the most precise
_QUANTIZERS = (
    ("int8", _compute_bounded_int8_scales),
    ("int8", _compute_int8_scales),
    ("int16", _compute_int16_scales),
)


def check_overflow(name: str, integers: Array, is_smoothed: bool) -> None:
    """Raises ValueError if some input can overflow the engine's arithmetic with `integers`."""
    if integers.dtype != np.int16:
        return
    values = integers.astype(np.float64)
    if is_smoothed and np.abs(values).max() > _fastlstm.get_max_quantized_value(16):
        raise ValueError(
            f"{name} has magnitude {np.abs(values).max():.0f} in row "
            f"{np.abs(values).max(axis=1).argmax()}, expected at most "
            f"{_fastlstm.get_max_quantized_value(16)}: it can overflow an accumulator."
        )
    block_norms = _compute_max_block_norms(values)
    if block_norms.max() > MAX_INT16_BLOCK_NORM:
        raise ValueError(
            f"{name} has a block with L2 norm {block_norms.max():.1f} in row "
            f"{block_norms.argmax()}, expected at most {MAX_INT16_BLOCK_NORM}: it can overflow an "
            "accumulator."
        )


def _compute_max_block_norms(matrix: Array) -> Array:
    """Returns the max L2 norm of the k blocks of each row."""
    block_starts = np.arange(0, matrix.shape[1], INT16_BLOCK_SIZE)
    squared_norms = np.add.reduceat(np.square(matrix), block_starts, axis=1)
    return np.asarray(np.sqrt(squared_norms.max(axis=1)))


def _compute_rms(values: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.square(values).mean(axis)))
