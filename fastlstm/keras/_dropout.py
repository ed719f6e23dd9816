"""Applies the dropout masks that a Keras cell draws, so that a seed gives Keras's results."""

import keras
from keras import ops

from fastlstm._keras_semantics import cells
from fastlstm._keras_semantics.tensor_outputs import Tensor
from fastlstm.keras._cells import get_block_input_size, get_cell_kind


def requires_keras_loop(cell: keras.Layer) -> bool:
    return cells.is_dropout_ambiguous(get_cell_kind(cell), cell.dropout, cell.recurrent_dropout)


def apply_masks(cell: keras.Layer, x: Tensor, h: Tensor) -> tuple[Tensor, bool]:
    """Returns the engine's input in training, and whether it has the layout of `gate_masks`."""
    kind = get_cell_kind(cell)
    implementation = getattr(cell, "implementation", None)
    drops_x = cells.applies_dropout(kind, cell.dropout)
    drops_h = cells.applies_recurrent_dropout(kind, cell.recurrent_dropout, implementation)
    if not (drops_x or drops_h):
        return x, False
    x_masks = cell.get_dropout_mask(x[:, 0]) if drops_x else ops.ones_like(x[:, 0])
    if not (drops_h or cells.has_per_gate_masks(kind, implementation)):
        return x * ops.cast(ops.expand_dims(x_masks, 1), x.dtype), False
    h_masks = cell.get_recurrent_dropout_mask(h) if drops_h else ops.ones_like(h)

    # One multiplication writes all blocks: [x, 1] * [x_mask, h_mask] for each gate.
    stacked_masks = [_stack_by_gate(masks, kind, x.dtype) for masks in (x_masks, h_masks)]
    block_masks = ops.concatenate(stacked_masks, 2)
    batch_size, step_count, _ = ops.shape(x)
    x_and_ones = ops.pad(x, [[0, 0], [0, 0], [0, cell.units]], constant_values=1)
    blocks = ops.expand_dims(x_and_ones, 2) * ops.expand_dims(block_masks, 1)
    return ops.reshape(blocks, (batch_size, step_count, get_block_input_size(cell))), True


def _stack_by_gate(masks: Tensor | list[Tensor], kind: str, dtype: object) -> Tensor:
    """Returns (B, gates, width) in the engine's gate order, from one mask or one per gate."""
    if isinstance(masks, list):
        by_gate = cells.reorder_gates(masks, kind)
    else:
        by_gate = [masks] * cells.count_gates(kind)
    stacked: Tensor = ops.cast(ops.stack(by_gate, 1), dtype)
    return stacked
