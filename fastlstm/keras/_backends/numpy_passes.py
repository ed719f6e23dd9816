"""The forward and backward passes as functions of flat array lists, for `tf.numpy_function`."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fastlstm._core import runtime
from fastlstm._core.checks import call_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config
from fastlstm._core.native import NativeLayer, NativeWeights, Recording

_get_native_layer = lru_cache(maxsize=256)(NativeLayer)


class NumpyPasses:
    """An absent mask or tape is passed as an empty one-dimensional array."""

    def __init__(self, config: Config, return_sequences: bool) -> None:
        self._config = config
        self._return_sequences = return_sequences
        self._native_layer = _get_native_layer(config, runtime.isa)
        self._state_count = len(config.state_widths)

    def forward(
        self, records_tape: bool, mask: Array, x: Array, *state_and_weights: Array
    ) -> list[Array]:
        """Returns y, the parts of the final state, and the tape."""
        config = self._config
        state = call_checks.join_state(state_and_weights[: self._state_count])
        call = call_checks.check_call(
            config, x, state, None, _decode_mask(mask), None, self._return_sequences
        )
        weights = self._bind_weights(state_and_weights)
        if not records_tape:
            y, final_state = weights.infer(
                call.x, call.state, call.steps, return_sequences=call.return_sequences
            )
            return [y, *call_checks.split_state(final_state), np.empty(0, config.dtype)]
        y, final_state, recording = weights.record(call, seed=None, keeps_x=False)
        return [y, *call_checks.split_state(final_state), np.asarray(recording.tape)]

    def backward(
        self, input_gradient: bool, tape: Array, mask: Array, x: Array, *operands: Array
    ) -> list[Array]:
        """Returns the gradients of x (if `input_gradient`), the initial state and the weights.

        `operands` holds the initial state, the weights, dy and the gradient of the final state.
        """
        output_count = 1 + self._state_count
        state_and_weights = operands[:-output_count]
        dy, *d_final_state = operands[-output_count:]
        if not tape.size:  # The forward pass ran with training=False, as for a saliency map.
            tape = self.forward(True, mask, x, *state_and_weights)[-1]
        recording = Recording(
            tape, x.shape, mask=_decode_mask(mask), return_sequences=self._return_sequences, x=x
        )
        dx, d_state, d_weights, _ = self._bind_weights(state_and_weights).backward(
            recording, dy, call_checks.join_state(d_final_state), input_gradient=input_gradient
        )
        gradients = [*call_checks.split_state(d_state), *d_weights]
        return gradients if dx is None else [dx, *gradients]

    def _bind_weights(self, state_and_weights: Sequence[Array]) -> NativeWeights:
        weights = list(state_and_weights[self._state_count :])
        return self._native_layer.bind(weights, may_change=True)


def _decode_mask(mask: Array) -> Array | None:
    return mask if mask.ndim == 2 else None
