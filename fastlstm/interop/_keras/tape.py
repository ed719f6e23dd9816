"""The tape of `KerasRecurrent.forward`."""

from typing import NamedTuple

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.layers.inference import InferenceLayer
from fastlstm._core.layers.tape import Tape
from fastlstm._keras_semantics.array_outputs import BackwardFn
from fastlstm.interop._keras.go_backwards import reverse_time


class KerasTape(NamedTuple):
    owner: InferenceLayer  # The wrapped layer, which several wrappers may share
    go_backwards: bool
    layer_tape: Tape
    axes: Axes
    dropout_scales: Array | None  # The factors that dropout applied to x
    output_shape: tuple[int, ...]
    backward_fns: list[BackwardFn]  # One per transform of y, in forward order
    initial_resets: Array | None  # With go_backwards, the (batch,) reset flags of step 0

    def gates(self, layer: int = 0) -> dict[str, Array]:
        """Each step's gate values, as from the layer's tape, in the time order of x."""
        gates = self.layer_tape.gates(layer)
        return {name: self._restore_time_order(values) for name, values in gates.items()}

    def cells(self, layer: int = 0) -> Array:
        """An LSTM's c after each step, shaped like the gates."""
        return self._restore_time_order(self.layer_tape.cells(layer))

    def _restore_time_order(self, values: Array) -> Array:
        return reverse_time(values, self.axes) if self.go_backwards else values
