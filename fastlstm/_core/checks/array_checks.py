"""Validates array arguments, and converts them to NumPy arrays."""

import math
import sys
from numbers import Number
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def as_real_array(name: str, value: object, hint: str = "") -> Array:
    """Returns a real array of any dtype, without copying if `value` already is one.

    `hint` is appended to the error message for ragged input.
    """
    if type(value) is not np.ndarray:
        value = _make_numpy_compatible(name, value)
    elif value.dtype.kind == "f":
        return value
    try:
        array = np.asarray(value)
        if array.dtype == object and array.size and np.ndim(array.flat[0]):
            array = np.asarray(array.tolist())  # A column of vectors
    except ValueError as error:
        message = f"{name} has elements of unequal length, expected a rectangular array. {hint}"
        raise ValueError(message.strip()) from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__} that cannot be read as an array, expected an "
            f"array-like: {error}"
        ) from error
    if array.dtype == object:
        for item in array.flat:
            if isinstance(item, complex) or not isinstance(item, Number | np.bool_):
                raise TypeError(f"{name} holds {item!r:.60}, expected real numbers.")
        try:
            return array.astype(np.float64)
        except OverflowError as error:
            raise ValueError(
                f"{name} holds a number that is too large, expected values in the range of "
                f"float64: {error}."
            ) from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, expected real numbers.")
    return array


def _make_numpy_compatible(name: str, value: object) -> object:
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked values ({np.ma.count_masked(value)} of {value.size}), expected "
            "none. Replace them with .filled()."
        )
    # A tensor can exist only if the user has imported PyTorch.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor_type is not None and isinstance(value, tensor_type):
        # NumPy has no bfloat16.
        return value.detach().float() if "bfloat16" in str(value.dtype) else value.detach()
    return value


def as_float_array(name: str, value: object) -> Array:
    """Keeps float64, and converts other dtypes to float32."""
    array = as_real_array(name, value)
    return array if array.dtype == np.float64 else np.asarray(array, np.float32)


def as_contiguous(array: Array, dtype: DTypeLike) -> Array:
    result = np.asarray(array, dtype, order="C")
    return result if result.flags.aligned else result.copy()


def as_contiguous_features(array: Array, dtype: DTypeLike) -> Array:
    """Makes only the last axis contiguous, so overlapping windows remain views."""
    is_compatible = array.dtype == dtype and array.flags.aligned
    if is_compatible and (array.shape[-1] == 1 or array.strides[-1] == array.itemsize):
        return array
    return _convert_windows(array, dtype) if array.ndim == 3 else as_contiguous(array, dtype)


def _convert_windows(array: Array, dtype: DTypeLike) -> Array:
    """If the sequences overlap in memory, converts only the underlying series."""
    base_stride = math.gcd(*array.strides[:2]) or array.itemsize
    strides = [stride // base_stride for stride in array.strides[:2]]
    length = 1 + strides[0] * (array.shape[0] - 1) + strides[1] * (array.shape[1] - 1)
    if min(strides) < 0 or not array.size or length >= array.shape[0] * array.shape[1]:
        return as_contiguous(array, dtype)
    series = as_contiguous(
        as_strided(array, (length, array.shape[2]), (base_stride, array.strides[2])), dtype
    )
    token_bytes = array.shape[2] * series.itemsize
    return as_strided(
        series, array.shape, (strides[0] * token_bytes, strides[1] * token_bytes, series.itemsize)
    )


def check_shape(
    name: str, array: Array, shape: tuple[int, ...], axis_names: str, hint: str = ""
) -> None:
    if array.shape != shape:
        expected = f"({axis_names}) = {shape}" if axis_names else str(shape)
        raise ValueError(f"{name} has shape {array.shape}, expected {expected}. {hint}".strip())


def validate_indices(name: str, value: object, high: int, high_description: str) -> Array:
    """Returns a new int64 array with values from 0 to `high`."""
    array = as_real_array(name, value)
    if array.dtype == bool:
        raise TypeError(f"{name} holds booleans, expected integers.")
    is_invalid = (array < 0) | (array > high)
    if array.dtype.kind == "f":
        is_invalid |= array != np.floor(array)
    if is_invalid.any():
        raise ValueError(
            f"{name} holds {array[is_invalid][0]}, expected integers from 0 to {high} "
            f"({high_description})."
        )
    return array.astype(np.int64, order="C")


def as_bool_array(name: str, value: object) -> Array:
    """Returns a new boolean array, from booleans or from 0 and 1."""
    array = as_real_array(name, value)
    if array.dtype != bool and (is_invalid := (array != 0) & (array != 1)).any():
        raise ValueError(f"{name} holds {array[is_invalid][0]}, expected booleans, or 0 and 1.")
    return array.astype(bool)
