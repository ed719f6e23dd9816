"""The loop over time, with lengths, masks, resets, dropout and zoneout."""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import CheckedCall
from fastlstm._core.config import Config
from fastlstm.reference import masks
from fastlstm.reference.cells import CELLS
from fastlstm.reference.masks import Salt
from fastlstm.reference.weights import AffineCache, Weights


class Sublayer:
    """One direction of one stacked layer, in one call. Sequences are (steps, batch, features).

    A seed selects training, which samples the random masks and keeps the caches for `backward`.
    """

    def __init__(
        self, config: Config, call: CheckedCall, index: int, weights: Weights, seed: int | None
    ) -> None:
        direction = index % config.directions
        axes = call.axes
        self.config = config
        self.cell = CELLS[config.cell](config, direction, weights)
        self.is_training = seed is not None
        self.is_reversed = config.reverse or direction == 1
        self.timesteps = range(axes.step_count)[:: -1 if self.is_reversed else 1]
        self.is_active = call.steps.get_active_mask(axes)
        self.resets = self._get_reset_mask(call)

        self.input_caches: list[AffineCache] = []
        self.step_caches: dict[int, object] = {}
        self.h_prev: dict[int, Array] = {}  # By step, for the gradient of gate_masks

        self.recurrent_dropout: Array | None = None  # Scales of h, (batch, features)
        self.output_dropout: Array | None = None  # Scales of y
        self.gate_masks: Array | None = None  # Scales of h, (steps, gates, batch, features)
        shapes = [(axes.step_count, axes.batch_size, size) for size in config.state_widths.values()]
        # For h and c, the weight of the previous value at each step. Inference uses its mean.
        zoneout_rate = np.array(config.zoneout, config.dtype)
        self.zoneout = [np.broadcast_to(zoneout_rate, shape) for shape in shapes]
        if seed is not None:
            self._sample_masks(seed, index, shapes)

    def _get_reset_mask(self, call: CheckedCall) -> Array:
        """A reset at t separates steps t - 1 and t, so in reverse it applies before step t - 1."""
        no_resets = np.zeros_like(self.is_active)
        if call.steps.reset is None:
            return no_resets
        axes = call.axes
        resets: Array = axes.to_time_major(call.steps.reset) & call.steps.get_length_mask(axes)
        return np.vstack([resets[1:], no_resets[:1]]) if self.is_reversed else resets

    def _sample_masks(self, seed: int, index: int, shapes: list[tuple[int, int, int]]) -> None:
        """`shapes` are those of h and c over all steps."""
        config = self.config
        h_shape = shapes[0]
        is_last_layer = index // config.directions == config.num_layers - 1
        if rate := config.recurrent_dropout:
            shape = (1, *h_shape[1:])
            scales = masks.sample_dropout_scales(rate, seed, index, Salt.RECURRENT_DROPOUT, shape)
            self.recurrent_dropout = scales[0].astype(config.dtype)
        if (rate := config.dropout) and not is_last_layer:
            scales = masks.sample_dropout_scales(rate, seed, index, Salt.DROPOUT, h_shape)
            self.output_dropout = scales.astype(config.dtype)
        if rate := config.zoneout:
            self.zoneout = [
                masks.sample_mask(rate, seed, index, salt, shape).astype(config.dtype)
                for salt, shape in zip([Salt.ZONEOUT_H, Salt.ZONEOUT_C], shapes, strict=False)
            ]

    def forward(self, x: Array, state: list[Array]) -> Array:
        """Returns y, and updates `state` in place from the initial to the final state."""
        tokens = x[self.is_active]
        if self.config.gate_masks:
            blocks = np.stack(np.split(x, len(self.config.gate_order), axis=2))
            x_by_gate, scales = np.split(blocks, [-self.config.hidden_size], axis=3)
            tokens = x_by_gate[:, self.is_active]
            self.gate_masks = scales.swapaxes(0, 1)
        projected_tokens, self.input_caches = self.cell.project_input(tokens)
        input_term = self._pad_tokens(projected_tokens)
        y = np.zeros((*self.is_active.shape, self.config.output_size), x.dtype)
        for t in self.timesteps:
            self._reset_state(state, t)
            indices = np.flatnonzero(self.is_active[t])
            state_prev = [part[indices] for part in state]
            dropped_h = self._apply_recurrent_dropout(state_prev[0], t, indices)
            state_next, cache = self.cell.forward(input_term[t, indices], dropped_h, state_prev)
            for k, part in enumerate(state):
                if self.config.zoneout:
                    keep = self.zoneout[k][t, indices]
                    state_next[k] = keep * state_prev[k] + (1 - keep) * state_next[k]
                part[indices] = state_next[k]
            y[t, indices] = state_next[0]
            if self.is_training:
                self.step_caches[t] = cache
                self.h_prev[t] = state_prev[0]
        return y if self.output_dropout is None else y * self.output_dropout

    def backward(self, dy: Array, d_state: list[Array], step_norms: Array) -> Array:
        """Returns dx, and updates `d_state` in place to the gradient of the initial state.

        `step_norms` receives the norm of the gradient of h at each step.
        """
        config = self.config
        if self.output_dropout is not None:
            dy = dy * self.output_dropout
        width = len(config.gate_order) * config.hidden_size
        d_input_term = np.zeros((*self.is_active.shape, width), dy.dtype)
        d_gate_masks = None if self.gate_masks is None else np.zeros_like(self.gate_masks)
        for t in reversed(self.timesteps):
            indices = np.flatnonzero(self.is_active[t])
            d_next = [part[indices] for part in d_state]
            d_next[0] += dy[t, indices]
            step_norms[t] = np.linalg.norm(d_next[0].astype(np.float64))
            d_zoneout = []
            if config.zoneout:
                d_zoneout = [
                    keep[t, indices] * d for keep, d in zip(self.zoneout, d_next, strict=True)
                ]
                d_next = [d - d_bypass for d, d_bypass in zip(d_next, d_zoneout, strict=True)]
            d_input_term[t, indices], d_dropped_h, d_prev = self.cell.backward(
                d_next, self.step_caches[t]
            )
            for k, part in enumerate(d_state):
                part[indices] = d_prev[k] + d_zoneout[k] if config.zoneout else d_prev[k]
            d_h = self._apply_recurrent_dropout(d_dropped_h, t, indices)
            if d_gate_masks is not None:
                d_gate_masks[t][:, indices] = d_dropped_h * self.h_prev[t]
                d_h = d_h.sum(0)
            d_state[0][indices] += d_h
            self._reset_state(d_state, t)
        dx = self.cell.project_input_backward(d_input_term[self.is_active], self.input_caches)
        if d_gate_masks is not None:
            d_blocks = np.concatenate([dx, d_gate_masks.swapaxes(0, 1)[:, self.is_active]], axis=2)
            dx = np.hstack(list(d_blocks))
        return self._pad_tokens(dx)

    def get_last_step_mask(self) -> Array:
        """Returns booleans of shape (steps, batch): True at each sequence's last active step."""
        reverse_order = slice(None) if self.is_reversed else slice(None, None, -1)
        remaining_counts = self.is_active[reverse_order].cumsum(0)[reverse_order]
        return np.asarray(self.is_active & (remaining_counts == 1))

    def _reset_state(self, state: list[Array], t: int) -> None:
        for part in state:
            part[self.resets[t]] = 0

    def _apply_recurrent_dropout(self, h: Array, t: int, indices: Array) -> Array:
        """Applies recurrent dropout to h, or to its gradient."""
        if self.gate_masks is not None:
            return np.asarray(h * self.gate_masks[t][:, indices])
        return h if self.recurrent_dropout is None else h * self.recurrent_dropout[indices]

    def _pad_tokens(self, tokens: Array) -> Array:
        """Scatters (tokens, features) to (steps, batch, features), with zeros at inactive steps."""
        padded = np.zeros((*self.is_active.shape, tokens.shape[1]), tokens.dtype)
        padded[self.is_active] = tokens
        return padded
