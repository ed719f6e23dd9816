"""The replacement for `RNN.inner_loop`, written in `keras.ops` for all back ends."""

import keras
from keras import ops

from fastlstm._keras_semantics.tensor_outputs import EngineOutputs, Tensor, convert_outputs
from fastlstm.keras import _backends, _cells, _dropout
from fastlstm.keras._backends import EngineCall
from fastlstm.keras._hook import Hook

# The last output, the output sequence in processing order, and the final state.
type LoopResult = tuple[Tensor, Tensor, list[Tensor]]


class InnerLoop(Hook):
    """Replaces a layer's `inner_loop`. The layer's `call` still prepares and stores the state."""

    def __init__(self, layer: keras.layers.RNN, precision: str | None) -> None:
        self._layer = layer
        self._precision = precision

    def __call__(
        self,
        sequences: Tensor,
        initial_state: Tensor | list[Tensor],
        mask: Tensor | list[Tensor] | None,
        training: bool = False,
    ) -> LoopResult:
        layer = self._layer
        if can_use_engine(layer):
            step_mask = keras.tree.flatten(mask)[0]
            state = keras.tree.flatten(initial_state)
            # In an unrolled loop, the output at masked steps differs between the back ends.
            requires_keras = (layer.unroll and step_mask is not None) or (
                training and _dropout.requires_keras_loop(layer.cell)
            )
            if not requires_keras and _has_exact_shapes(layer.cell, sequences, state, step_mask):
                run_engine = _backends.get_backend().exclude_from_compilation(self._run_engine)
                return run_engine(sequences, state, step_mask, bool(training))
        result: LoopResult = type(layer).inner_loop(
            layer, sequences, initial_state, mask, training=training
        )
        return result

    def _run_engine(
        self, sequences: Tensor, initial_state: list[Tensor], mask: Tensor | None, training: bool
    ) -> LoopResult:
        layer = self._layer
        call = self._prepare_call(sequences, initial_state, mask, training)
        y, final_state = _backends.get_backend().run_layer(call)
        final_state = [ops.squeeze(part, 0) for part in final_state]
        last_output, outputs = convert_outputs(
            EngineOutputs(y, initial_state[0], final_state[0], call.mask),
            ops,
            backend_name=keras.backend.backend(),
            return_sequences=layer.return_sequences,
            go_backwards=layer.go_backwards,
            zero_output_for_mask=layer.zero_output_for_mask,
        )
        return last_output, outputs, final_state

    def _prepare_call(
        self, sequences: Tensor, initial_state: list[Tensor], mask: Tensor | None, training: bool
    ) -> EngineCall[Tensor]:
        layer = self._layer
        cell = layer.cell
        x = ops.cast(sequences, cell.compute_dtype)
        gate_masks = False
        if training:
            x, gate_masks = _dropout.apply_masks(cell, x, initial_state[0])
        config = _cells.get_config(layer, self._precision, gate_masks)
        if layer.stateful:  # It overwrites the initial state, which PyTorch's autograd has saved.
            initial_state = [ops.copy(part) for part in initial_state]
        # A policy assigned after `build` leaves the variables in their dtype, and unless Keras's
        # x64 mode is on, its operations return float32 for float64.
        return EngineCall(
            config=config,
            x=ops.cast(x, config.dtype),
            state=[ops.cast(ops.expand_dims(part, 0), config.dtype) for part in initial_state],
            weights=[ops.cast(weight, config.dtype) for weight in _cells.convert_weights(cell)],
            mask=None if mask is None else ops.cast(mask, "bool"),
            return_sequences=layer.return_sequences,
            training=training,
        )


def can_use_engine(layer: keras.layers.RNN) -> bool:
    """Evaluated in each call, because a layer's policy and activations can be assigned later."""
    return _backends.get_backend().can_run(layer.cell) and not _cells.get_fallback_reason(layer)


def _has_exact_shapes(
    cell: keras.Layer, x: Tensor, state: list[Tensor], mask: Tensor | None
) -> bool:
    """Any other shapes fall back to Keras, which either broadcasts them or raises an error."""
    if len(x.shape) != 3 or 0 in x.shape:
        return False
    batch_size, step_count, _ = x.shape
    return (
        _matches_shape(x, (batch_size, step_count, cell.kernel.shape[0]))
        and all(_matches_shape(part, (batch_size, cell.units)) for part in state)
        and (mask is None or _matches_shape(mask, (batch_size, step_count)))
    )


def _matches_shape(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    """None is a dynamic dimension, which matches any size."""
    return len(tensor.shape) == len(shape) and all(
        actual is None or expected is None or actual == expected
        for actual, expected in zip(tensor.shape, shape, strict=True)
    )
