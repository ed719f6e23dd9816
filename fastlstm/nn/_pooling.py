"""Wrappers that reduce a recurrent layer's output to one vector per sequence."""

from typing import NamedTuple, TypeGuard, cast

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State, StateLike, check_tape
from fastlstm._core.config import Config
from fastlstm._core.gradients import Gradients
from fastlstm._core.json_type import JsonObject
from fastlstm._core.saving.saveable import Saveable, deserialize, serialize
from fastlstm.nn._members import OutputAdapter, PoolableMember, RecurrentMember


class _Wrapper[Wrapped: RecurrentMember](Saveable):
    def __init__(self, layer: Wrapped) -> None:
        if isinstance(layer, _Wrapper) or not is_recurrent(layer):
            raise TypeError(f"layer is a {type(layer).__name__}, expected a recurrent layer.")
        self.layer = layer

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        return serialize(self.layer)

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        _Wrapper.__init__(self, deserialize(arguments, tensors))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer!r})"


class Last[Wrapped: RecurrentMember = RecurrentMember](_Wrapper[Wrapped]):
    """Wraps a recurrent layer, and returns only each direction's last output, (B, D * H)."""

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Array, State]:
        y, final_state = self._adapted_layer(
            x, state, lengths=lengths, mask=mask, reset=reset, return_sequences=False
        )
        return y, final_state

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[Array, State, object]:
        y, final_state, tape = self._adapted_layer.forward(
            x, state, lengths=lengths, mask=mask, reset=reset, return_sequences=False, seed=seed
        )
        return y, final_state, tape

    def backward(
        self,
        tape: object,
        dy: ArrayLike | None,
        dstate: StateLike = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients:
        layer = cast(PoolableMember, self.layer)
        return layer.backward(tape, dy, dstate, input_gradient=input_gradient)

    @property
    def _adapted_layer(self) -> PoolableMember:
        layer = self.layer
        source = layer._select_last_output() if isinstance(layer, OutputAdapter) else layer
        return cast(PoolableMember, source)


class _Reduction(NamedTuple):
    """The values of the reduction over time that are saved for the backward pass."""

    axes: Axes
    output_width: int
    mean_weights: Array  # (batch, 1): the reciprocal of the number of active steps
    argmax_steps: Array | None  # (1, batch, output_width), or None without `maximum`


class PooledTape(NamedTuple):
    owner: object
    layer_tape: object
    reduction: _Reduction


class Pooled[Wrapped: RecurrentMember = RecurrentMember](_Wrapper[Wrapped]):
    """Wraps a recurrent layer, and concatenates its final h and mean output, (B, 2 * D * H).

    The mean gives every step a direct gradient path from the loss, even in a long sequence.
    If the layer merges its directions, the mean is that of the merged output, of width H.
    With `maximum`, the maximum of each output over time is appended, which detects brief events.
    """

    maximum = False

    def __init__(self, layer: Wrapped, *, maximum: bool = False) -> None:
        super().__init__(layer)
        self.maximum = scalar_checks.validate_bool("maximum", maximum)

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        description, tensors = super()._serialize_state()
        return description | {"maximum": self.maximum}, tensors

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        description = dict(arguments)
        maximum = description.pop("maximum", False)
        Pooled.__init__(self, deserialize(description, tensors), maximum=maximum)

    def __repr__(self) -> str:
        return f"Pooled({self.layer!r}{', maximum=True' if self.maximum else ''})"

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Array, State]:
        y, final_state = self._adapted_layer(x, state, lengths=lengths, mask=mask, reset=reset)
        return self._pool_outputs(y, final_state, lengths, mask)[0], final_state

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[Array, State, PooledTape]:
        y, final_state, tape = self._adapted_layer.forward(
            x, state, lengths=lengths, mask=mask, reset=reset, seed=seed
        )
        pooled, reduction = self._pool_outputs(y, final_state, lengths, mask)
        return pooled, final_state, PooledTape(self, tape, reduction)

    def backward(
        self,
        tape: PooledTape,
        dy: ArrayLike,
        dstate: StateLike = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients:
        check_tape(self, tape, PooledTape)
        layer = cast(PoolableMember, self.layer)
        config = layer.config
        axes, output_width, mean_weights, argmax_steps = tape.reduction
        mean_start = config.directions * config.output_size
        mean_end = mean_start + output_width
        pooled_width = mean_end + (output_width if self.maximum else 0)
        d_pooled = array_checks.as_real_array("dy", dy)
        array_checks.check_shape("dy", d_pooled, (*axes.batch_shape, pooled_width), "")
        d_pooled = d_pooled.reshape(axes.batch_size, pooled_width)

        dstate = _add_final_h_gradient(config, axes, dstate, d_pooled[:, :mean_start])
        d_step = np.multiply(d_pooled[:, mean_start:mean_end], mean_weights, dtype=config.dtype)
        d_steps = np.broadcast_to(d_step, (axes.step_count, *d_step.shape))
        if argmax_steps is not None:
            d_steps = d_steps.copy()
            np.put_along_axis(d_steps, argmax_steps, (d_step + d_pooled[:, mean_end:])[None], 0)
        d_outputs = axes.restore_input_layout(d_steps)
        return layer.backward(tape.layer_tape, d_outputs, dstate, input_gradient=input_gradient)

    @property
    def _adapted_layer(self) -> PoolableMember:
        layer = self.layer
        source = layer._select_sequence_output() if isinstance(layer, OutputAdapter) else layer
        return cast(PoolableMember, source)

    def _pool_outputs(
        self, y: Array, state: State, lengths: object, mask: object
    ) -> tuple[Array, _Reduction]:
        config = cast(PoolableMember, self.layer).config
        axes = Axes.from_shape(config, y.shape)
        active = call_checks.check_steps(axes, lengths, mask, None).get_active_mask(axes)
        outputs = axes.to_time_major(y)
        mean_weights = (1 / np.maximum(active.sum(0), 1)).astype(y.dtype)[:, None]
        mean = outputs.sum(0) * mean_weights
        statistics = [mean]
        argmax_steps = None
        if self.maximum and axes.step_count:
            candidates = outputs if active.all() else np.where(active[..., None], outputs, -np.inf)
            argmax_steps = candidates.argmax(0)[None]
            statistics.append(np.take_along_axis(outputs, argmax_steps, 0)[0])
        elif self.maximum:
            statistics.append(mean)  # Zeros, because the sequence is empty
        output_width = y.shape[-1]
        statistics = [array.reshape(*axes.batch_shape, output_width) for array in statistics]
        final_h = call_checks.split_state(state)[0][-config.directions :]
        pooled = np.concatenate([*final_h, *statistics], -1)
        return pooled, _Reduction(axes, output_width, mean_weights, argmax_steps)


def _add_final_h_gradient(
    config: Config, axes: Axes, dstate: StateLike, d_final_h: Array
) -> StateLike:
    """Adds `d_final_h`, (batch, D * H), to the last layer's dh in `dstate`."""
    directions = config.directions
    width = config.output_size
    dh = np.zeros((config.num_layers * directions, axes.batch_size, width), config.dtype)
    dh[-directions:] = d_final_h.reshape(axes.batch_size, directions, width).swapaxes(0, 1)
    dh = dh if axes.is_batched else dh[:, 0]
    caller_dstate = call_checks.check_state(config, axes, dstate, "dstate")
    if caller_dstate is None:
        return (dh, None) if config.cell == "LSTM" else dh
    caller_dh, *caller_dc = call_checks.split_state(caller_dstate)
    return call_checks.join_state([dh + caller_dh, *caller_dc])


def unwrap_member[Member](member: Member) -> Member | RecurrentMember:
    """Returns the layer inside a Last or Pooled, and any other member unchanged."""
    return member.layer if isinstance(member, _Wrapper) else member


def is_recurrent(member: object) -> TypeGuard[RecurrentMember]:
    is_callable_instance = callable(member) and not isinstance(member, type)
    return is_callable_instance and get_batch_first(member) is not None


def get_batch_first(member: object) -> bool | None:
    layer = unwrap_member(member)
    batch_first: bool | None = getattr(layer, "batch_first", None)
    if batch_first is None:
        batch_first = getattr(getattr(layer, "config", None), "batch_first", None)
    return batch_first
