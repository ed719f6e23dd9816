"""The dense layer. It uses the engine's GEMM, to avoid contention with NumPy's BLAS threads."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import _fastlstm
from fastlstm._core import runtime
from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import MAX_INPUT_SIZE, Shape
from fastlstm._core.layers.initial_weights import sample_glorot_uniform
from fastlstm._core.parameters import Parameters
from fastlstm.nn._feedforward import Argument, BackwardFn, Layer


class Linear(Layer):
    """y = x @ weight.T + bias, on the last axis of x. Names and shapes are PyTorch's.

    `weight` is (out_features, in_features), initialized Glorot-uniform from `seed`. `bias` is
    initialized to zero.
    """

    in_features = Argument[int]()
    out_features = Argument[int]()
    bias = Argument[bool]()
    dtype = Argument[str]()

    _params: Parameters[_fastlstm.Linear]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = "float32",
        seed: int | None = None,
    ) -> None:
        shapes = self._configure(in_features, out_features, bias, dtype)
        weights = {name: np.zeros(shape, self.dtype) for name, shape in shapes.items()}
        weights["weight"][:] = sample_glorot_uniform(
            np.random.default_rng(scalar_checks.validate_seed(seed)), shapes["weight"]
        )
        self._deserialize_state(self._arguments, weights)

    def _configure(
        self, in_features: object, out_features: object, bias: object, dtype: object
    ) -> dict[str, Shape]:
        self._arguments = {
            "in_features": scalar_checks.validate_integer(
                "in_features", in_features, 1, MAX_INPUT_SIZE
            ),
            "out_features": scalar_checks.validate_integer(
                "out_features", out_features, 1, MAX_INPUT_SIZE
            ),
            "bias": scalar_checks.validate_bool("bias", bias),
            "dtype": scalar_checks.validate_float_dtype(dtype),
        }
        shapes: dict[str, Shape] = {"weight": (self.out_features, self.in_features)}
        if bias:
            shapes["bias"] = (self.out_features,)
        return shapes

    @staticmethod
    def _bind_weights(arrays: dict[str, Array]) -> _fastlstm.Linear:
        return _fastlstm.create_linear(runtime.isa, arrays["weight"], arrays.get("bias"))

    def __call__(self, x: ArrayLike) -> Array:
        array = self._validate_input(x)
        rows = array_checks.as_contiguous(array, self.dtype).reshape(-1, self.in_features)
        y = self._params.snapshot.engine.forward(rows)
        return y.reshape(*array.shape[:-1], self.out_features)

    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]:
        array = self._validate_input(x)
        shape = array.shape
        # A copy, so that a later change of x does not change the gradients.
        rows = np.array(array, self.dtype, order="C").reshape(-1, self.in_features)
        engine = self._params.snapshot.engine

        def backward(dy: Array, input_gradient: bool) -> tuple[Array | None, dict[str, Array]]:
            d_rows = array_checks.as_contiguous(dy, self.dtype).reshape(-1, self.out_features)
            dx, d_weight, d_bias = engine.backward(rows, d_rows, input_gradient)
            d_params = {"weight": d_weight}
            if d_bias is not None:
                d_params["bias"] = d_bias
            return None if dx is None else dx.reshape(shape), d_params

        return engine.forward(rows).reshape(*shape[:-1], self.out_features), backward

    def _validate_input(self, x: ArrayLike) -> Array:
        array = array_checks.as_real_array("x", x)
        if array.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"x has shape {array.shape}, expected (..., {self.in_features}), because "
                f"in_features is {self.in_features}."
            )
        return array
