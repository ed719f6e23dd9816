"""Applies the output rules with `keras.ops`, so that the back end differentiates them."""

from types import ModuleType
from typing import NamedTuple, Protocol, Self

from fastlstm._keras_semantics.output_rules import (
    MaskedOutput,
    repeats_initial_state,
    select_masked_output,
)


class Tensor(Protocol):
    """The interface that the tensors of all Keras back ends share."""

    @property
    def shape(self) -> tuple[int | None, ...]: ...

    @property
    def dtype(self) -> object: ...

    def __getitem__(self, index: object, /) -> Self: ...

    def __mul__(self, other: Self, /) -> Self: ...


class EngineOutputs(NamedTuple):
    y: Tensor  # (B, T, H) in input order. It is read only with `return_sequences`.
    initial_h: Tensor  # (B, H)
    final_h: Tensor  # (B, H)
    mask: Tensor | None  # (B, T) in input order


def convert_outputs(
    outputs: EngineOutputs,
    ops: ModuleType,
    *,
    backend_name: str,
    return_sequences: bool,
    go_backwards: bool,
    zero_output_for_mask: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the last output and the output sequence, as `RNN.inner_loop` does."""
    y, initial_h, final_h, mask = outputs
    rule = select_masked_output(zero_output_for_mask, return_sequences)
    if mask is not None and go_backwards:
        mask = ops.flip(mask, 1)

    def get_leading_output(h: Tensor) -> Tensor:
        """Returns the output that precedes the first active step."""
        return h if repeats_initial_state(backend_name) else ops.zeros_like(h)

    if return_sequences:
        y = ops.flip(y, 1) if go_backwards else y
        if mask is not None and rule is MaskedOutput.REPEAT:
            y = _repeat_outputs(y, mask, get_leading_output(initial_h), ops)
        return y[:, -1], y
    if mask is None:
        last_output = final_h
    elif rule is MaskedOutput.ZERO:
        last_output = ops.where(mask[:, -1:], final_h, 0)
    else:
        has_active_step = ops.any(mask, 1, keepdims=True)
        last_output = ops.where(has_active_step, final_h, get_leading_output(final_h))
    return last_output, ops.expand_dims(last_output, 1)


def _repeat_outputs(y: Tensor, mask: Tensor, leading_output: Tensor, ops: ModuleType) -> Tensor:
    """Fills each masked step with the latest active output, or else with `leading_output`."""
    batch_size, step_count = ops.shape(mask)
    steps = ops.expand_dims(ops.arange(step_count, dtype="int32"), 0)
    # keras.ops has no cumulative maximum, so the active steps are sorted first and then counted.
    active_steps = ops.argsort(ops.where(mask, steps, steps + step_count), 1)
    active_counts = ops.cumsum(ops.cast(mask, "int32"), 1)
    source_steps = ops.take_along_axis(active_steps, ops.maximum(active_counts - 1, 0), 1)
    offsets = ops.expand_dims(ops.arange(batch_size, dtype="int32") * step_count, 1)
    repeated = ops.take(ops.reshape(y, (-1, y.shape[2])), offsets + source_steps, 0)
    has_source = ops.expand_dims(active_counts > 0, 2)
    output_sequence: Tensor = ops.where(has_source, repeated, ops.expand_dims(leading_output, 1))
    return output_sequence
