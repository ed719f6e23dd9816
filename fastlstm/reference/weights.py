"""The operations that use a sublayer's parameters, each with its backward function.

A backward function takes the gradient `d` of the result, returns that of x, and records the terms
of the parameters' gradients. `rows` selects the rows of a parameter that belong to some gates.
"""

from typing import NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.reference.functions import standardize, standardize_backward

ALL_ROWS = slice(0, None)


class NormCache(NamedTuple):
    standardized: Array
    inverse_std: Array


class AffineCache(NamedTuple):
    x: Array
    rows: slice
    norm: NormCache | None


class Weights:
    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays  # By name, without the sublayer's suffix
        # The pairs (d, x) by parameter name and start row. The gradient is the sum of d.T @ x.
        self._gradient_terms: dict[tuple[str, int], list[tuple[Array, Array]]] = {}

    def apply_affine(
        self, connection: str, x: Array, rows: slice = ALL_ROWS
    ) -> tuple[Array, AffineCache]:
        """Returns W x + b, or gain * LN(W x) + b with layer_norm. `connection` is "ih" or "hh"."""
        product = self.multiply(f"weight_{connection}", x, rows)
        result, norm = self.normalize_and_shift(connection, product, rows)
        return result, AffineCache(x, rows, norm)

    def apply_affine_backward(self, connection: str, d: Array, cache: AffineCache) -> Array:
        d_product = self.normalize_and_shift_backward(connection, d, cache.norm, cache.rows)
        return self.multiply_backward(f"weight_{connection}", d_product, cache.x, cache.rows)

    def normalize_and_shift(
        self, connection: str, x: Array, rows: slice = ALL_ROWS
    ) -> tuple[Array, NormCache | None]:
        """Applies layer normalization if there is a gain, and adds the bias if there is one."""
        cache = None
        if f"gain_{connection}" in self._arrays:
            cache = NormCache(*standardize(x))
            x = self.multiply(f"gain_{connection}", cache.standardized, rows)
        if f"bias_{connection}" in self._arrays:
            x = x + self._arrays[f"bias_{connection}"][rows]
        return x, cache

    def normalize_and_shift_backward(
        self, connection: str, d: Array, cache: NormCache | None, rows: slice = ALL_ROWS
    ) -> Array:
        if f"bias_{connection}" in self._arrays:
            self._record_gradient_term(f"bias_{connection}", rows, d, np.ones_like(d[:, :1]))
        if cache is not None:
            d = self.multiply_backward(f"gain_{connection}", d, cache.standardized, rows)
            d = standardize_backward(d, cache.standardized, cache.inverse_std)
        return d

    def multiply(self, name: str, x: Array, rows: slice = ALL_ROWS) -> Array:
        """Returns x @ W.T for a matrix parameter, or x * w for a vector parameter."""
        weight = self._arrays[name][rows]
        return np.asarray(x @ weight.T if weight.ndim == 2 else x * weight)

    def multiply_backward(self, name: str, d: Array, x: Array, rows: slice = ALL_ROWS) -> Array:
        self._record_gradient_term(name, rows, d, x)
        weight = self._arrays[name][rows]
        return np.asarray(d @ weight if weight.ndim == 2 else d * weight)

    def _record_gradient_term(self, name: str, rows: slice, d: Array, x: Array) -> None:
        self._gradient_terms.setdefault((name, rows.start), []).append((d, x))

    def pop_gradients(self) -> dict[str, Array]:
        """Reduces and clears the recorded terms, with one matmul for all steps, which is faster."""
        gradients = {name: np.zeros_like(array) for name, array in self._arrays.items()}
        for (name, start), terms in self._gradient_terms.items():
            d = np.concatenate([d for d, _ in terms])
            x = np.concatenate([x for _, x in terms])
            total = d.T @ x if gradients[name].ndim == 2 else (d * x).sum(0)
            gradients[name][start : start + len(total)] += total
        self._gradient_terms = {}
        return gradients


class PerGateWeights(Weights):
    """For `gate_masks`: each x is (gates, batch, features), and gate k multiplies only x[k]."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        super().__init__(arrays)
        row_count, hidden_size = arrays["weight_hh"].shape
        gate_starts = range(0, row_count, hidden_size)
        self._gate_slices = [slice(start, start + hidden_size) for start in gate_starts]

    def multiply(self, name: str, x: Array, rows: slice = ALL_ROWS) -> Array:
        multiply = super().multiply
        gates = self._select_gates(rows)
        return np.hstack([multiply(name, x[index], gate_rows) for index, gate_rows in gates])

    def multiply_backward(self, name: str, d: Array, x: Array, rows: slice = ALL_ROWS) -> Array:
        gates = self._select_gates(rows)
        dx = np.zeros_like(x)
        for (index, gate_rows), d_gate in zip(gates, np.hsplit(d, len(gates)), strict=True):
            dx[index] = super().multiply_backward(name, d_gate, x[index], gate_rows)
        return dx

    def _select_gates(self, rows: slice) -> list[tuple[int, slice]]:
        """Returns the index and the weight rows of each gate within `rows`."""
        selected_rows = range(self._gate_slices[-1].stop)[rows]
        return [
            (index, gate_rows)
            for index, gate_rows in enumerate(self._gate_slices)
            if gate_rows.start in selected_rows
        ]
