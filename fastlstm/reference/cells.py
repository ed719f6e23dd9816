"""One step of each cell with all its options, forward and backward. Arrays are (batch, features).

`forward` takes three arguments, and returns the new state and a cache:

    input_term  W_ih x + b_ih, from `project_input`
    dropped_h   h after recurrent dropout, which the recurrent weights multiply;
                with gate_masks, one for each gate on a leading axis
    state       [h, c] for an LSTM, and [h] otherwise

`backward` takes the gradient of the new state and the cache, and returns the gradients of those
three. As in docs/cells.md, `a` is a pre-activation.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config
from fastlstm.reference.functions import activate, activate_backward, clip, clip_backward
from fastlstm.reference.weights import ALL_ROWS, AffineCache, NormCache, Weights


class Cell[Cache](ABC):
    def __init__(self, config: Config, direction: int, weights: Weights) -> None:
        self.config = config
        self.weights = weights
        self.activations = config.get_activations(direction)

    @abstractmethod
    def forward(
        self, input_term: Array, dropped_h: Array, state: list[Array]
    ) -> tuple[list[Array], Cache]: ...

    @abstractmethod
    def backward(self, d_state: list[Array], cache: Cache) -> tuple[Array, Array, list[Array]]: ...

    def get_input_row_slices(self) -> list[slice]:
        """Returns the slices of W_ih x that layer normalization treats separately."""
        return [ALL_ROWS]

    def project_input(self, x: Array) -> tuple[Array, list[AffineCache]]:
        """The input term is independent of the state, so x can contain the tokens of all steps."""
        terms, caches = zip(
            *(self.weights.apply_affine("ih", x, rows) for rows in self.get_input_row_slices()),
            strict=True,
        )
        return terms[0] if len(terms) == 1 else np.hstack(terms), list(caches)

    def project_input_backward(self, d: Array, caches: list[AffineCache]) -> Array:
        dx = [self.weights.apply_affine_backward("ih", d[:, cache.rows], cache) for cache in caches]
        return sum(dx[1:], dx[0])


class LSTMCache(NamedTuple):
    recurrent_cache: AffineCache
    a: dict[str, Array]  # By gate, with the peepholes added
    gates: tuple[Array, Array, Array, Array]  # i, f, g, o
    c_prev: Array
    unclipped_c: Array
    c: Array
    norm: NormCache | None
    normalized_c: Array
    activated_c: Array
    unprojected_h: Array


class LSTM(Cell[LSTMCache]):
    def forward(
        self, input_term: Array, dropped_h: Array, state: list[Array]
    ) -> tuple[list[Array], LSTMCache]:
        config = self.config
        weights = self.weights
        _, candidate_activation, output_activation = self.activations
        _, c_prev = state
        recurrent_term, recurrent_cache = weights.apply_affine("hh", dropped_h)
        order = config.gate_order
        a = dict(zip(order, np.hsplit(input_term + recurrent_term, len(order)), strict=True))

        i = self.compute_gate("i", a, c_prev)
        f = 1 - i if config.coupled else self.compute_gate("f", a, c_prev)
        g = activate(candidate_activation, a["g"], config.gate_clip)
        unclipped_c = f * c_prev + i * g
        c = clip(unclipped_c, config.cell_clip)
        o = self.compute_gate("o", a, c)
        normalized_c, norm = weights.normalize_and_shift("c", c)
        activated_c = activate(output_activation, normalized_c)
        unprojected_h = o * activated_c
        h = weights.multiply("weight_hr", unprojected_h) if config.proj_size else unprojected_h

        return [h, c], LSTMCache(
            recurrent_cache=recurrent_cache,
            a=a,
            gates=(i, f, g, o),
            c_prev=c_prev,
            unclipped_c=unclipped_c,
            c=c,
            norm=norm,
            normalized_c=normalized_c,
            activated_c=activated_c,
            unprojected_h=unprojected_h,
        )

    def backward(self, d_state: list[Array], cache: LSTMCache) -> tuple[Array, Array, list[Array]]:
        config = self.config
        weights = self.weights
        _, candidate_activation, output_activation = self.activations
        a = cache.a
        c_prev = cache.c_prev
        i, f, g, o = cache.gates
        d_h, d_c = d_state
        d_a: dict[str, Array] = {}

        if config.proj_size:
            d_h = weights.multiply_backward("weight_hr", d_h, cache.unprojected_h)
        d_normalized_c = activate_backward(
            output_activation, d_h * o, cache.normalized_c, cache.activated_c
        )
        d_c = d_c + weights.normalize_and_shift_backward("c", d_normalized_c, cache.norm)
        d_c = d_c + self.compute_gate_backward("o", d_h * cache.activated_c, o, a, cache.c, d_a)
        d_c = clip_backward(d_c, cache.unclipped_c, config.cell_clip)
        d_a["g"] = activate_backward(candidate_activation, d_c * i, a["g"], g, config.gate_clip)
        d_f = d_c * c_prev
        d_i = d_c * g - d_f if config.coupled else d_c * g
        d_c_prev = d_c * f
        d_c_prev += self.compute_gate_backward("i", d_i, i, a, c_prev, d_a)
        d_c_prev += self.compute_gate_backward("f", d_f, f, a, c_prev, d_a)

        d_preactivations = np.hstack([d_a[gate] for gate in config.gate_order])
        d_dropped_h = weights.apply_affine_backward("hh", d_preactivations, cache.recurrent_cache)
        return d_preactivations, d_dropped_h, [np.zeros_like(d_state[0]), d_c_prev]

    def compute_gate(self, name: str, a: dict[str, Array], c: Array) -> Array:
        """Returns i, f or o, or 1 for an absent gate. Adds the peephole term to `a[name]`."""
        if name not in a:
            return np.ones_like(c)
        if self.config.peephole:
            a[name] = a[name] + self.weights.multiply("weight_ch", c, self.get_peephole_rows(name))
        return activate(self.activations[0], a[name], self.config.gate_clip)

    def compute_gate_backward(
        self,
        name: str,
        d: Array,
        value: Array,
        a: dict[str, Array],
        c: Array,
        d_a: dict[str, Array],
    ) -> Array | float:
        """Sets `d_a[name]`, and returns the gradient of c through the peephole."""
        if name not in a:
            return 0.0
        d_a[name] = activate_backward(self.activations[0], d, a[name], value, self.config.gate_clip)
        if not self.config.peephole:
            return 0.0
        return self.weights.multiply_backward(
            "weight_ch", d_a[name], c, self.get_peephole_rows(name)
        )

    def get_peephole_rows(self, name: str) -> slice:
        start = self.config.gate_order.replace("g", "").index(name) * self.config.hidden_size
        return slice(start, start + self.config.hidden_size)


class GRUCache(NamedTuple):
    h_prev: Array
    dropped_h: Array
    rz_cache: AffineCache
    a_rz: Array
    rz: Array
    n_cache: AffineCache
    n_recurrent_term: Array  # W_hn h + b_hn, or without reset_after W_hn (r * h) + b_hn
    a_n: Array
    n: Array


class GRU(Cell[GRUCache]):
    def __init__(self, config: Config, direction: int, weights: Weights) -> None:
        super().__init__(config, direction, weights)
        self.rz_rows = slice(0, 2 * config.hidden_size)
        self.n_rows = slice(2 * config.hidden_size, None)

    def get_input_row_slices(self) -> list[slice]:
        return [self.rz_rows, self.n_rows] if self.config.layer_norm else [ALL_ROWS]

    def forward(
        self, input_term: Array, dropped_h: Array, state: list[Array]
    ) -> tuple[list[Array], GRUCache]:
        config = self.config
        weights = self.weights
        gate_activation, candidate_activation = self.activations
        (h_prev,) = state

        rz_recurrent_term, rz_cache = weights.apply_affine("hh", dropped_h, self.rz_rows)
        a_rz = input_term[:, self.rz_rows] + rz_recurrent_term
        rz = activate(gate_activation, a_rz, config.gate_clip)
        r, z = np.hsplit(rz, 2)
        if config.reset_after:
            n_recurrent_term, n_cache = weights.apply_affine("hh", dropped_h, self.n_rows)
            a_n = input_term[:, self.n_rows] + r * n_recurrent_term
        else:
            n_recurrent_term, n_cache = weights.apply_affine("hh", r * dropped_h, self.n_rows)
            a_n = input_term[:, self.n_rows] + n_recurrent_term
        n = activate(candidate_activation, a_n, config.gate_clip)
        h = z * h_prev + (1 - z) * n

        return [h], GRUCache(
            h_prev=h_prev,
            dropped_h=dropped_h,
            rz_cache=rz_cache,
            a_rz=a_rz,
            rz=rz,
            n_cache=n_cache,
            n_recurrent_term=n_recurrent_term,
            a_n=a_n,
            n=n,
        )

    def backward(self, d_state: list[Array], cache: GRUCache) -> tuple[Array, Array, list[Array]]:
        config = self.config
        weights = self.weights
        gate_activation, candidate_activation = self.activations
        r, z = np.hsplit(cache.rz, 2)
        (d_h,) = d_state

        d_z = d_h * (cache.h_prev - cache.n)
        d_n = d_h * (1 - z)
        d_a_n = activate_backward(candidate_activation, d_n, cache.a_n, cache.n, config.gate_clip)
        if config.reset_after:
            d_r = d_a_n * cache.n_recurrent_term
            d_dropped_h = weights.apply_affine_backward("hh", d_a_n * r, cache.n_cache)
        else:
            d_reset_h = weights.apply_affine_backward("hh", d_a_n, cache.n_cache)
            d_r = d_reset_h * cache.dropped_h
            d_r = d_r.sum(0) if config.gate_masks else d_r
            d_dropped_h = d_reset_h * r
        d_rz = np.hstack([d_r, d_z])
        d_a_rz = activate_backward(gate_activation, d_rz, cache.a_rz, cache.rz, config.gate_clip)
        d_dropped_h += weights.apply_affine_backward("hh", d_a_rz, cache.rz_cache)
        return np.hstack([d_a_rz, d_a_n]), d_dropped_h, [d_h * z]


class RNNCache(NamedTuple):
    recurrent_cache: AffineCache
    a: Array
    h: Array


class RNN(Cell[RNNCache]):
    def forward(
        self, input_term: Array, dropped_h: Array, state: list[Array]
    ) -> tuple[list[Array], RNNCache]:
        recurrent_term, recurrent_cache = self.weights.apply_affine("hh", dropped_h)
        a = input_term + recurrent_term
        h = activate(self.activations[0], a, self.config.gate_clip)
        return [h], RNNCache(recurrent_cache, a, h)

    def backward(self, d_state: list[Array], cache: RNNCache) -> tuple[Array, Array, list[Array]]:
        (d_h,) = d_state
        d_a = activate_backward(self.activations[0], d_h, cache.a, cache.h, self.config.gate_clip)
        return (
            d_a,
            self.weights.apply_affine_backward("hh", d_a, cache.recurrent_cache),
            [np.zeros_like(d_h)],
        )


# Each cell has its own type of cache, which is opaque to the loop over time.
AnyCell = Cell[Any]

CELLS: dict[str, type[AnyCell]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
