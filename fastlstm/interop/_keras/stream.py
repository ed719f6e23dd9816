"""The stream of a Keras layer that repeats its output at a masked step."""

import threading

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import call_checks, stream_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State, StateLike
from fastlstm._core.config import Config
from fastlstm._core.layers.stream import Stream
from fastlstm._core.native import NativeWeights
from fastlstm._core.parameters import Parameters
from fastlstm._core.time_reversal import get_reset_mask
from fastlstm._keras_semantics.array_outputs import find_source_steps, repeat_outputs


class RepeatingStream(Stream):
    """The output to repeat at the start of a chunk is the last layer's h.

    The exception is an assigned h, which is not an output: as in a call with an initial state,
    y is zero until the sequence's first active step.
    """

    def __init__(self, config: Config, params: Parameters[NativeWeights], batch_size: int) -> None:
        super().__init__(config, params, batch_size)
        self._lock = threading.RLock()  # Makes reading h and running a chunk atomic.
        # (batch_size, width). It is NaN for the sequences that have advanced since the assignment.
        self._assigned_h: Array | None = None

    def step(
        self, x: ArrayLike, *, rows: ArrayLike | None = None, out: Array | None = None
    ) -> Array:
        with self._lock:
            y = super().step(x, rows=rows, out=out)
            if self._assigned_h is not None:
                self._mark_advanced(self._get_batch_indices(rows))
            return y

    def __call__(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        with self._lock:
            if lengths is None and mask is None and self._assigned_h is None:
                return super().__call__(x, reset=reset, rows=rows, out=out)
            batch_indices = self._get_batch_indices(rows)
            previous_outputs = self._get_latest_outputs()[batch_indices]
            y = super().__call__(x, lengths=lengths, mask=mask, reset=reset, rows=rows, out=out)
            axes = Axes.from_shape(self._config, y.shape)
            steps = call_checks.check_steps(axes, lengths, mask, reset)
            active = steps.get_active_mask(axes)
            resets = get_reset_mask(steps, axes)
            self._mark_advanced(batch_indices[active.any(0)])
        repeat_outputs(y, find_source_steps(active, resets, 1), axes)
        is_leading = ~np.logical_or.accumulate(active | resets)
        np.copyto(axes.to_time_major(y), previous_outputs, where=is_leading[..., None])
        return y

    @property
    def state(self) -> State:
        """A read-only copy of h, or of (h, c) for an LSTM, each (L, batch_size, width)."""
        return super().state

    @state.setter
    def state(self, state: StateLike) -> None:
        with self._lock:
            Stream.state.__set__(self, state)  # type: ignore[attr-defined]
            self._assigned_h = self._copy_last_layer_h()

    def reset(self, rows: ArrayLike | None = None) -> None:
        with self._lock:
            super().reset(rows)

    def _copy_last_layer_h(self) -> Array:
        h: Array = call_checks.split_state(self.state)[0][-1].copy()
        return h

    def _get_latest_outputs(self) -> Array:
        h = self._copy_last_layer_h()
        if self._assigned_h is not None:
            # Compares values, because compiled code can advance a sequence through the capsule.
            h[(h == self._assigned_h).all(-1)] = 0
        return h

    def _mark_advanced(self, batch_indices: Array) -> None:
        if self._assigned_h is not None:
            self._assigned_h[batch_indices] = np.nan
            if np.isnan(self._assigned_h[:, 0]).all():
                self._assigned_h = None

    def _get_batch_indices(self, rows: ArrayLike | None) -> Array:
        batch_indices = stream_checks.check_rows(self.batch_size, rows)
        return np.arange(self.batch_size) if batch_indices is None else batch_indices
