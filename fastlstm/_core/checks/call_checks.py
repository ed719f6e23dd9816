"""Validates the arguments of a recurrent call, and converts them to the engine's formats."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config

type LSTMState = tuple[Array, Array]  # (h, c)
type State = Array | LSTMState  # The state of a GRU or an RNN is h alone.
# The accepted types of a state argument. None means zeros.
type StateLike = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None


class Axes(NamedTuple):
    """The leading axes of x."""

    step_count: int
    batch_size: int
    is_batched: bool
    batch_first: bool

    @classmethod
    def from_shape(cls, config: Config, shape: tuple[int, ...]) -> Axes:
        if len(shape) == 2:
            return cls(shape[0], batch_size=1, is_batched=False, batch_first=False)
        step_count, batch_size = shape[1::-1] if config.batch_first else shape[:2]
        return cls(step_count, batch_size, is_batched=True, batch_first=config.batch_first)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.batch_size,) if self.is_batched else ()

    @property
    def shape(self) -> tuple[int, ...]:
        if self.batch_first:
            return self.batch_size, self.step_count
        return self.step_count, *self.batch_shape

    @property
    def names(self) -> str:
        if not self.is_batched:
            return "steps"
        return "batch, steps" if self.batch_first else "steps, batch"

    def to_time_major(self, array: Array) -> Array:
        """Returns a view whose first axes are (steps, batch)."""
        if not self.is_batched:
            return array[:, None]
        return array.swapaxes(0, 1) if self.batch_first else array

    def restore_input_layout(self, array: Array) -> Array:
        """Inverts `to_time_major`."""
        if not self.is_batched:
            return array[:, 0]
        return array.swapaxes(0, 1) if self.batch_first else array


class StepSelection(NamedTuple):
    """Selects the active steps. The arrays are copies, so a tape can retain them."""

    lengths: Array | None
    mask: Array | None
    reset: Array | None

    def get_active_mask(self, axes: Axes) -> Array:
        """Returns booleans of shape (steps, batch), False at padded and masked steps."""
        length_mask = self.get_length_mask(axes)
        return length_mask if self.mask is None else length_mask & axes.to_time_major(self.mask)

    def count_tokens(self, axes: Axes) -> int:
        """A token is one step of one sequence. Padding is excluded."""
        if self.lengths is None:
            return axes.step_count * axes.batch_size
        return int(self.lengths.sum())

    def get_length_mask(self, axes: Axes) -> Array:
        lengths = (
            np.full(axes.batch_size, axes.step_count) if self.lengths is None else self.lengths
        )
        return np.arange(axes.step_count)[:, None] < lengths


ALL_STEPS = StepSelection(lengths=None, mask=None, reset=None)


class CheckedCall(NamedTuple):
    x: Array
    state: State | None
    steps: StepSelection
    return_sequences: bool
    axes: Axes


def check_call(
    config: Config,
    x: object,
    state: object,
    lengths: object,
    mask: object,
    reset: object,
    return_sequences: object,
) -> CheckedCall:
    x = check_input(config, x)
    axes = Axes.from_shape(config, x.shape)
    return CheckedCall(
        x,
        check_state(config, axes, state),
        check_steps(axes, lengths, mask, reset),
        scalar_checks.validate_bool("return_sequences", return_sequences),
        axes,
    )


def check_input(config: Config, x: object) -> Array:
    array = array_checks.as_real_array(
        "x", x, "Pad the sequences to the same length, and pass lengths=."
    )
    check_input_shape(config, array)
    return array_checks.as_contiguous_features(array, config.dtype)


def check_input_shape(config: Config, array: Array) -> None:
    if array.ndim not in (2, 3) or array.shape[-1] != config.input_size:
        leading_axes = "batch, steps" if config.batch_first else "steps, batch"
        width = config.input_size
        hint = " Add a feature axis with x[..., None]." if width == 1 and array.ndim < 3 else ""
        raise ValueError(
            f"x has shape {array.shape}, expected ({leading_axes}, {width}), or (steps, {width}) "
            f"for one sequence, because input_size is {width}.{hint}"
        )


def check_state(config: Config, axes: Axes, state: object, name: str = "state") -> State | None:
    if state is None:
        return None
    parts = read_state_parts(config, axes, state, name, array_checks.as_real_array)
    return join_state([array_checks.as_contiguous(part, config.dtype) for part in parts])


def read_state_parts(
    config: Config, axes: Axes, state: object, name: str, convert: Callable[[str, object], Array]
) -> list[Array]:
    """Returns [h] or [h, c], converted by `convert`, with validated shapes. None means zeros."""
    widths = config.state_widths
    components: Sequence[object]
    if len(widths) == 1 or state is None:
        components = [state] * len(widths)
    elif isinstance(state, tuple | list) and len(state) == 2:
        components = state
    elif isinstance(state, tuple | list):
        raise TypeError(f"{name} has {len(state)} items, expected the pair (h, c).")
    else:
        raise TypeError(f"{name} is a {type(state).__name__}, expected the pair (h, c).")
    sublayer_count = config.num_layers * config.directions
    axis_names = (
        "layers * directions, batch, hidden" if axes.is_batched else "layers * directions, hidden"
    )
    hint = "batch_first does not apply to the state." if axes.batch_first else ""
    parts = []
    for (component_name, width), part in zip(widths.items(), components, strict=True):
        label = f"{component_name} in {name}"
        shape = (sublayer_count, *axes.batch_shape, width)
        array = np.zeros(shape) if part is None else convert(label, part)
        array_checks.check_shape(label, array, shape, axis_names, hint)
        parts.append(array)
    return parts


def split_state(state: State) -> list[Array]:
    """Returns [h, c] or [h] for a validated state."""
    return list(state) if isinstance(state, tuple | list) else [state]


def join_state[Part](parts: Sequence[Part]) -> Part | tuple[Part, Part]:
    return (parts[0], parts[1]) if len(parts) == 2 else parts[0]


def check_steps(axes: Axes, lengths: object, mask: object, reset: object) -> StepSelection:
    if lengths is None and mask is None and reset is None:
        return ALL_STEPS
    if lengths is not None:
        lengths = array_checks.validate_indices(
            "lengths", lengths, axes.step_count, "the step count of x"
        )
        lengths = lengths if axes.is_batched else np.atleast_1d(lengths)
        array_checks.check_shape("lengths", lengths, (axes.batch_size,), "batch")
    return StepSelection(
        lengths, _check_step_flags("mask", mask, axes), _check_step_flags("reset", reset, axes)
    )


def _check_step_flags(name: str, value: object, axes: Axes) -> Array | None:
    if value is None:
        return None
    flags = array_checks.as_bool_array(name, value)
    array_checks.check_shape(name, flags, axes.shape, axes.names)
    return flags


def check_output_gradient(
    config: Config, axes: Axes, return_sequences: bool, dy: object
) -> Array | None:
    if dy is None:
        return None
    array = array_checks.as_real_array("dy", dy)
    leading_shape = axes.shape if return_sequences else axes.batch_shape
    shape = (*leading_shape, config.directions * config.output_size)
    array_checks.check_shape("dy", array, shape, "", "It must have the shape of y.")
    return array_checks.as_contiguous_features(array, config.dtype)


class OwnedTape(Protocol):
    @property
    def owner(self) -> object: ...


def check_tape(owner: object, tape: object, tape_type: type[OwnedTape]) -> None:
    if not isinstance(tape, tape_type):
        raise TypeError(f"tape is a {type(tape).__name__}, expected the tape from forward.")
    if tape.owner is not owner:
        raise ValueError("tape comes from another layer, expected one from this layer's forward.")
