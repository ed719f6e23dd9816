"""The layers without weights."""

import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

import _fastlstm
from fastlstm._core import activation_names, runtime
from fastlstm._core.activation_names import ActivationLike
from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Shape
from fastlstm._core.native import convert_activation
from fastlstm.nn._feedforward import Argument, BackwardFn, Layer
from fastlstm.nn._losses import softmax

_RANDOM_RANGE = 2**16  # Dropout compares one random uint16 per element with a threshold.


class Activation(Layer):
    """Applies "softmax" to the last axis, or any of the cells' activations to each element.

    `function` is a name, or a tuple of the name and its constants, such as ("leaky_relu", 0.2).
    """

    function = Argument[ActivationLike]()

    def __init__(self, function: ActivationLike) -> None:
        self._deserialize_state({"function": function}, {})

    def _configure(self, function: object) -> dict[str, Shape]:
        is_softmax = isinstance(function, str) and function.lower() == "softmax"
        self._arguments = {
            "function": "softmax"
            if is_softmax
            else activation_names.parse_activation(function).to_argument()
        }
        return {}

    def __call__(self, x: ArrayLike) -> Array:
        if self.function == "softmax":
            return softmax(x)
        return self._apply_activation(x, with_derivatives=False)[0]

    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]:
        if self.function == "softmax":
            return _softmax_forward(x)
        y, flat_derivatives = self._apply_activation(x, with_derivatives=True)
        assert flat_derivatives is not None
        derivatives = flat_derivatives.reshape(y.shape)
        return y, lambda dy, _: (np.asarray(dy * derivatives, derivatives.dtype), {})

    def _apply_activation(self, x: ArrayLike, with_derivatives: bool) -> tuple[Array, Array | None]:
        array = array_checks.as_float_array("x", x)
        flat_x = array_checks.as_contiguous(array, array.dtype).ravel()
        function = convert_activation(activation_names.parse_activation(self.function))
        y, derivatives = _fastlstm.activate(runtime.isa, function, flat_x, with_derivatives)
        return y.reshape(array.shape), derivatives


def _softmax_forward(x: ArrayLike) -> tuple[Array, BackwardFn]:
    y = softmax(x)

    def backward(dy: Array, input_gradient: bool) -> tuple[Array, dict[str, Array]]:
        return np.asarray(y * (dy - (dy * y).sum(-1, keepdims=True)), y.dtype), {}

    # The caller gets a copy, so that changing it does not change the gradient.
    return y.copy(), backward


class Dropout(Layer):
    """In `forward`, zeroes each element with probability `p` and divides the others by 1 - p.

    `noise_shape` describes the last axes of x. One mask is shared along each axis for which it has
    a 1 or no item, so (None, 1, None) drops the same features at all steps of a batch-first x.
    """

    p = Argument[float]()
    noise_shape = Argument[tuple[int | None, ...] | None]()

    def __init__(self, p: float = 0.5, *, noise_shape: Sequence[int | None] | None = None) -> None:
        self._deserialize_state({"p": p, "noise_shape": noise_shape}, {})

    def _configure(self, p: object, noise_shape: object = None) -> dict[str, Shape]:
        if not isinstance(noise_shape, list | tuple | None):
            raise TypeError(f"noise_shape is {noise_shape!r:.60}, expected a tuple or None.")
        if noise_shape is not None:
            noise_shape = tuple(
                size
                if size is None
                else scalar_checks.validate_integer("An item of noise_shape", size, 1, sys.maxsize)
                for size in noise_shape
            )
        self._arguments = {
            "p": scalar_checks.validate_real("p", p, 0, 1),
            "noise_shape": noise_shape,
        }
        return {}

    def __call__(self, x: ArrayLike) -> Array:
        return array_checks.as_float_array("x", x)

    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]:
        array = array_checks.as_float_array("x", x)
        shape = array.shape
        if self.noise_shape is not None:
            size_pairs = list(zip(shape[::-1], self.noise_shape[::-1], strict=False))
            if any(noise_size not in (None, 1, size) for size, noise_size in size_pairs):
                raise ValueError(
                    f"x has shape {shape}, expected trailing axes that match noise_shape "
                    f"{self.noise_shape}."
                )
            shape = tuple(1 if noise_size == 1 else size for size, noise_size in size_pairs)[::-1]
        threshold = round(self.p * _RANDOM_RANGE)
        element_count = math.prod(shape)
        # Each 64-bit draw gives four uint16 values, which is several times faster than floats.
        random_values = np.random.SFC64(seed).random_raw(-(-element_count // 4)).view(np.uint16)
        scales = (random_values[:element_count] >= threshold).astype(array.dtype).reshape(shape)
        scales *= _RANDOM_RANGE / max(_RANDOM_RANGE - threshold, 1)
        return array * scales, lambda dy, _: (np.multiply(dy, scales, dtype=scales.dtype), {})


class Masking(Layer):
    """Zeroes the steps whose features all equal `value`. Later recurrent layers skip them."""

    value = Argument[float]()

    def __init__(self, value: float = 0.0) -> None:
        self._deserialize_state({"value": value}, {})

    def _configure(self, value: object) -> dict[str, Shape]:
        self._arguments = {"value": scalar_checks.validate_real("value", value)}
        return {}

    def __call__(self, x: ArrayLike) -> Array:
        return self._forward(x, None)[0]

    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]:
        array = array_checks.as_float_array("x", x)
        mask = self.steps_kept(array)[..., None]
        return array * mask, lambda dy, _: (dy * mask, {})

    def steps_kept(self, x: ArrayLike) -> Array:
        return np.asarray((array_checks.as_float_array("x", x) != self.value).any(-1))
