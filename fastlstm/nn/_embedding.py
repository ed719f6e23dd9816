"""A lookup table from integer indices to learned vectors."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import _fastlstm
from fastlstm._core import runtime
from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import MAX_INPUT_SIZE, Shape
from fastlstm.nn._feedforward import Argument, BackwardFn, Layer


class Embedding(Layer):
    """y = weight[x], for integer indices x of any shape. `weight` is initialized from N(0, 1).

    With `mask_zero`, a Sequential's later recurrent layers skip the steps at which x is 0.
    """

    num_embeddings = Argument[int]()
    embedding_dim = Argument[int]()
    mask_zero = Argument[bool]()
    dtype = Argument[str]()

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mask_zero: bool = False,
        dtype: DTypeLike = "float32",
        seed: int | None = None,
    ) -> None:
        shape = self._configure(num_embeddings, embedding_dim, mask_zero, dtype)["weight"]
        rng = np.random.default_rng(scalar_checks.validate_seed(seed))
        self._deserialize_state(self._arguments, {"weight": rng.standard_normal(shape, np.float32)})

    def _configure(
        self, num_embeddings: object, embedding_dim: object, mask_zero: object, dtype: object
    ) -> dict[str, Shape]:
        self._arguments = {
            "num_embeddings": scalar_checks.validate_integer(
                "num_embeddings", num_embeddings, 1, 2**31
            ),
            "embedding_dim": scalar_checks.validate_integer(
                "embedding_dim", embedding_dim, 1, MAX_INPUT_SIZE
            ),
            "mask_zero": scalar_checks.validate_bool("mask_zero", mask_zero),
            "dtype": scalar_checks.validate_float_dtype(dtype),
        }
        return {"weight": (self.num_embeddings, self.embedding_dim)}

    def __call__(self, x: ArrayLike) -> Array:
        return self._gather_rows(self._validate_indices(x))

    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]:
        indices = self._validate_indices(x)

        def backward(dy: Array, input_gradient: bool) -> tuple[None, dict[str, Array]]:
            d_rows = array_checks.as_contiguous(dy, self.dtype).reshape(-1, self.embedding_dim)
            d_weight = _fastlstm.sum_by_label(
                runtime.isa, d_rows, indices.ravel(), self.num_embeddings
            )
            return None, {"weight": d_weight}

        return self._gather_rows(indices), backward

    def steps_kept(self, x: ArrayLike) -> Array | None:
        return self._validate_indices(x) != 0 if self.mask_zero else None

    def _validate_indices(self, x: ArrayLike) -> Array:
        return array_checks.validate_indices("x", x, self.num_embeddings - 1, "num_embeddings - 1")

    def _gather_rows(self, indices: Array) -> Array:
        return self._params.snapshot.arrays["weight"].take(indices, axis=0)
