"""The activations that `forward` saves for `backward`."""

from typing import NoReturn

import numpy as np

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, StepSelection
from fastlstm._core.native import NativeWeights, Recording


class Tape:
    """The saved activations and the weights of one `forward` call. It is immutable."""

    def __init__(self, weights: NativeWeights, recording: Recording, axes: Axes) -> None:
        self._config = weights.layer.config
        self._weights = weights
        self._recording = recording
        self._axes = axes

    def gates(self, layer: int = 0) -> dict[str, Array]:
        """Each step's gate values: "i", "f", "g" and "o" for an LSTM, "r", "z" and "n" for a GRU.

        The arrays have the leading axes of x and directions * hidden_size features. They are zero
        at padded and masked steps. An absent gate is 1, and a coupled forget gate is 1 - i.
        """
        config = self._config
        if config.cell == "RNN":
            raise ValueError(
                "cell is RNN, expected LSTM or GRU: an RNN has no gates. Its activations at each "
                "step are y."
            )
        layer_index = scalar_checks.validate_layer_index(layer, config.num_layers)
        values = {name: self._read_activations(layer_index, name) for name in config.gate_order}
        if config.cell != "LSTM":
            return values
        steps = StepSelection(self._recording.lengths, self._recording.mask, reset=None)
        is_active = self._axes.restore_input_layout(steps.get_active_mask(self._axes))
        ones = np.ones_like(values["g"]) * is_active[..., None]
        if config.coupled:
            values["f"] = ones - values["i"]
        return {name: values[name] if name in values else ones.copy() for name in "ifgo"}

    def cells(self, layer: int = 0) -> Array:
        """An LSTM's cell state c after each step, with the shape of a gate's values."""
        config = self._config
        if config.cell != "LSTM":
            raise ValueError(
                f"cell is {config.cell}, expected LSTM: a {config.cell} has no cell state. Its "
                "state at each step is y."
            )
        layer_index = scalar_checks.validate_layer_index(layer, config.num_layers)
        return self._read_activations(layer_index, "c")

    def __deepcopy__(self, memo: object) -> Tape:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Tape cannot be pickled: it is valid only for one layer in one process.")

    def _read_activations(self, layer_index: int, name: str) -> Array:
        return self._weights.read_tape(self._recording, layer_index, name)
