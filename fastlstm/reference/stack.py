"""The loop over stacked layers and their directions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastlstm._core.checks import call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import CheckedCall, State, StateLike, join_state, split_state
from fastlstm._core.config import Config
from fastlstm._core.gradients import Gradients
from fastlstm.reference.sublayer import Sublayer
from fastlstm.reference.weights import PerGateWeights, Weights


class _Snapshot(Protocol):
    @property
    def arrays(self) -> Mapping[str, Array]: ...


class _Parameters(Protocol):
    @property
    def snapshot(self) -> _Snapshot: ...


class Layer(Protocol):
    """The attributes that the reference reads. `state_dict` would copy the weights per call."""

    @property
    def config(self) -> Config: ...

    @property
    def params(self) -> _Parameters: ...


@dataclass(frozen=True)
class Tape:
    config: Config
    call: CheckedCall
    sublayers: list[Sublayer]


def run(
    layer: Layer,
    x: ArrayLike,
    state: StateLike = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    return_sequences: bool = True,
    dtype: DTypeLike = np.float64,
) -> tuple[Array, State]:
    """The reference implementation of `layer(x, state, ...)`."""
    config = replace(layer.config, dtype=scalar_checks.validate_float_dtype(dtype), precision=None)
    call = call_checks.check_call(config, x, state, lengths, mask, reset, return_sequences)
    return _run_layers(config, call, _create_sublayers(layer, config, call, seed=None))


def forward(
    layer: Layer,
    x: ArrayLike,
    state: StateLike = None,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    return_sequences: bool = True,
    seed: int | None = None,
    dtype: DTypeLike = np.float64,
) -> tuple[Array, State, Tape]:
    """The reference implementation of `layer.forward`, with the same masks for the same seed."""
    seed = scalar_checks.resolve_seed(seed)
    config = replace(layer.config, dtype=scalar_checks.validate_float_dtype(dtype), precision=None)
    call = call_checks.check_call(config, x, state, lengths, mask, reset, return_sequences)
    sublayers = _create_sublayers(layer, config, call, seed)
    y, final_state = _run_layers(config, call, sublayers)
    return y, final_state, Tape(config, call, sublayers)


def _run_layers(
    config: Config, call: CheckedCall, sublayers: list[Sublayer]
) -> tuple[Array, State]:
    axes = call.axes
    state = _copy_state(config, call, call.state)
    y = axes.to_time_major(call.x)
    for layer_index in range(config.num_layers):
        outputs = [
            sublayers[index].forward(y, [part[index] for part in state])
            for index in _get_sublayer_indices(config, layer_index)
        ]
        y = np.concatenate(outputs, axis=2)

    if call.return_sequences:
        y = axes.restore_input_layout(y)
    else:
        y = np.where(_get_last_output_mask(config, sublayers), y, 0).sum(0)
        y = y if axes.is_batched else y[0]
    return y, _restore_state_layout(call, state)


def backward(tape: Tape, dy: ArrayLike | None, dstate: StateLike = None) -> Gradients[State]:
    """The reference implementation of `layer.backward`, for a tape from `reference.forward`."""
    config = tape.config
    call = tape.call
    sublayers = tape.sublayers
    axes = call.axes
    dy = call_checks.check_output_gradient(config, axes, call.return_sequences, dy)
    d_state = _copy_state(config, call, call_checks.check_state(config, axes, dstate, "dstate"))
    if dy is None:
        width = config.directions * config.output_size
        dy = np.zeros((axes.step_count, axes.batch_size, width), config.dtype)
    elif call.return_sequences:
        dy = axes.to_time_major(dy)
    else:
        dy = np.where(_get_last_output_mask(config, sublayers), dy, 0)

    step_norms = np.zeros((len(sublayers), axes.step_count))
    for layer_index in reversed(range(config.num_layers)):
        d_outputs = np.split(dy, config.directions, axis=2)
        dx = [
            sublayers[index].backward(d, [part[index] for part in d_state], step_norms[index])
            for index, d in zip(_get_sublayer_indices(config, layer_index), d_outputs, strict=True)
        ]
        dy = sum(dx[1:], dx[0])  # This layer's x is the previous layer's y.

    params = {
        name + suffix: gradient
        for sublayer, (_, _, suffix) in zip(sublayers, config.iter_sublayers(), strict=True)
        for name, gradient in sublayer.cell.weights.pop_gradients().items()
    }
    return Gradients(
        axes.restore_input_layout(dy), _restore_state_layout(call, d_state), params, step_norms
    )


def _create_sublayers(
    layer: Layer, config: Config, call: CheckedCall, seed: int | None
) -> list[Sublayer]:
    arrays = layer.params.snapshot.arrays
    sublayers = []
    for index, (_, _, suffix) in enumerate(config.iter_sublayers()):
        sublayer_arrays = {
            name.removesuffix(suffix): array.astype(config.dtype, copy=False)
            for name, array in arrays.items()
            if name.endswith(suffix)
        }
        weights = PerGateWeights(sublayer_arrays) if config.gate_masks else Weights(sublayer_arrays)
        sublayers.append(Sublayer(config, call, index, weights, seed))
    return sublayers


def _get_sublayer_indices(config: Config, layer_index: int) -> range:
    """Returns the indices of a stacked layer's sublayers."""
    return range(layer_index * config.directions, (layer_index + 1) * config.directions)


def _get_last_output_mask(config: Config, sublayers: list[Sublayer]) -> Array:
    """Returns a mask for a time-major y: True at each sequence's last output per direction."""
    step_masks = [sublayer.get_last_step_mask() for sublayer in sublayers[-config.directions :]]
    return np.stack(step_masks, axis=2).repeat(config.output_size, axis=2)


def _copy_state(config: Config, call: CheckedCall, state: State | None) -> list[Array]:
    """Returns a copy as [h] or [h, c], each (sublayers, batch, features)."""
    leading_shape = (config.num_layers * config.directions, call.axes.batch_size)
    parts = [
        np.zeros((*leading_shape, width), config.dtype) for width in config.state_widths.values()
    ]
    if state is not None:
        for part, source in zip(parts, split_state(state), strict=True):
            part[:] = source.reshape(part.shape)
    return parts


def _restore_state_layout(call: CheckedCall, parts: list[Array]) -> State:
    return join_state([part if call.axes.is_batched else part[:, 0] for part in parts])
