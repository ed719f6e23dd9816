"""The layouts of a caller's tensors, and their conversions for each backend.

The canonical layout is padded, and has a time axis and the axis order of the spec. Conversions to
and from it are differentiable. The native backend reads the caller's layout, which `array_formats`
describes to the extension.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastlstm._core.checks.call_checks import Axes
from fastlstm._core.config import Config, Shape
from fastlstm._core.native import SequenceLayout
from fastlstm.torch._tensors import as_contiguous_features, make_array_formats


class StepTensors(NamedTuple):
    """A StepSelection as tensors. `mask` and `reset` have the canonical layout."""

    lengths: Tensor | None
    mask: Tensor | None
    reset: Tensor | None


class Layout:
    """The padded input of a layer, which is already canonical. Other layouts derive from it."""

    has_time_axis = True
    is_packed = False
    batch_first = False  # Of the caller's tensors
    array_formats = make_array_formats(SequenceLayout.PADDED)

    def get_axes(self, config: Config, x: Tensor) -> Axes:
        """Returns the axes of the canonical x. Raises ValueError if `x` has the wrong shape."""
        shape = x.shape
        width = config.input_size
        if len(shape) not in (2, 3) or shape[-1] != width:
            names = "batch, steps" if self.batch_first or config.batch_first else "steps, batch"
            expected = f"({names}, {width}), or (steps, {width}) for one sequence"
            raise _make_input_shape_error(x, expected)
        return Axes.from_shape(config, shape)

    def get_state_axes(self, axes: Axes, sublayer_count: int) -> Shape:
        """Returns the shape of a state tensor without its last axis."""
        return (sublayer_count, *axes.batch_shape)

    def get_native_input_shape(self, axes: Axes, input_size: int) -> Shape:
        return (*axes.shape, input_size)

    to_native: Callable[[Tensor], Tensor] = staticmethod(as_contiguous_features)

    def from_native(self, sequence: Tensor) -> Tensor:
        return sequence

    def to_canonical(self, sequence: Tensor) -> Tensor:
        return sequence

    def from_canonical(self, sequence: Tensor) -> Tensor:
        return sequence

    def state_to_canonical(self, state: Tensor) -> Tensor:
        return state

    def state_from_canonical(self, state: Tensor) -> Tensor:
        return state


class BatchFirstLayout(Layout):
    """As in torch.nn, x runs as a time-major view, so y and dx are transposed views too."""

    batch_first = True
    array_formats = make_array_formats(SequenceLayout.BATCH_FIRST)

    def get_axes(self, config: Config, x: Tensor) -> Axes:
        axes = super().get_axes(config, x)
        if not axes.is_batched:
            return axes
        return Axes(x.shape[1], batch_size=x.shape[0], is_batched=True, batch_first=False)

    def to_canonical(self, sequence: Tensor) -> Tensor:
        return sequence.swapaxes(0, 1) if sequence.ndim == 3 else sequence

    from_canonical = to_canonical


class OneStepLayout(Layout):
    """The input of a cell, which has no time axis. Its state has no layer axis."""

    has_time_axis = False
    array_formats = make_array_formats(SequenceLayout.ONE_STEP)

    def get_axes(self, config: Config, x: Tensor) -> Axes:
        shape = x.shape
        width = config.input_size
        if len(shape) not in (1, 2) or shape[-1] != width:
            raise _make_input_shape_error(x, f"(batch, {width}), or ({width},) for one sequence")
        is_batched = len(shape) == 2
        return Axes(1, shape[0] if is_batched else 1, is_batched, batch_first=False)

    def get_state_axes(self, axes: Axes, sublayer_count: int) -> Shape:
        return axes.batch_shape

    def to_canonical(self, sequence: Tensor) -> Tensor:
        return sequence[None]

    def from_canonical(self, sequence: Tensor) -> Tensor:
        return sequence[0]

    def state_to_canonical(self, state: Tensor) -> Tensor:
        return state[None]

    def state_from_canonical(self, state: Tensor) -> Tensor:
        return state[0]


class PackedLayout(Layout):
    """The data of a PackedSequence. Canonical and native batches are unsorted, like the state.

    The data is ordered by timestep, but the engine takes the sequences concatenated.
    """

    is_packed = True
    array_formats = make_array_formats(SequenceLayout.CONCATENATED)

    def __init__(self, sequence: PackedSequence, config: Config) -> None:
        self.packing = sequence[1:]  # Excludes the data, whose lifetime autograd controls.
        batch_sizes = sequence.batch_sizes
        batch_size = int(batch_sizes[0])
        timesteps = torch.repeat_interleave(batch_sizes)
        token_indices = torch.arange(len(timesteps), device="cpu")
        batch_indices = token_indices - (batch_sizes.cumsum(0) - batch_sizes)[timesteps]
        if sequence.sorted_indices is not None:
            batch_indices = sequence.sorted_indices.cpu()[batch_indices]
        self.lengths = batch_indices.bincount(minlength=batch_size)
        sequence_offsets = self.lengths.cumsum(0) - self.lengths
        self._padded_indices = timesteps * batch_size + batch_indices
        self._concatenated_indices = sequence_offsets[batch_indices] + timesteps
        self._packed_indices = token_indices.scatter(0, self._concatenated_indices, token_indices)
        self._axes = Axes(len(batch_sizes), batch_size, is_batched=True, batch_first=False)
        shape = (len(token_indices), config.input_size)
        if sequence.data.shape != shape:
            expected = f"(sum of batch_sizes, input_size) = {shape} as packed data"
            raise _make_input_shape_error(sequence.data, expected)

    def get_axes(self, config: Config, x: Tensor) -> Axes:
        return self._axes

    def get_native_input_shape(self, axes: Axes, input_size: int) -> Shape:
        return len(self._packed_indices), input_size

    def to_native(self, sequence: Tensor) -> Tensor:
        return as_contiguous_features(sequence.index_select(0, self._packed_indices))

    def from_native(self, sequence: Tensor) -> Tensor:
        return sequence.index_select(0, self._concatenated_indices)

    def to_canonical(self, sequence: Tensor) -> Tensor:
        axes = self._axes
        padded = sequence.new_zeros(axes.step_count * axes.batch_size, sequence.shape[1])
        padded = padded.index_copy(0, self._padded_indices.to(sequence.device), sequence)
        return padded.view(*axes.shape, -1)

    def from_canonical(self, sequence: Tensor) -> Tensor:
        tokens = sequence.reshape(-1, sequence.shape[2])
        return tokens.index_select(0, self._padded_indices.to(sequence.device))


PADDED = Layout()
BATCH_FIRST = BatchFirstLayout()
ONE_STEP = OneStepLayout()


def _make_input_shape_error(x: Tensor, expected: str) -> ValueError:
    return ValueError(f"input has shape {tuple(x.shape)}, expected {expected}.")
