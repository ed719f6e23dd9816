"""Keras on TensorFlow, whose graphs call the engine through `tf.numpy_function`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import keras
import tensorflow as tf

from fastlstm._core.checks.array_checks import Array
from fastlstm.keras._backends import EngineCall, is_exporting
from fastlstm.keras._backends.numpy_passes import NumpyPasses

type _Tensors = list[tf.Tensor]
type _GradientFn = Callable[..., _Tensors]

_UNSAVEABLE_MESSAGE = (
    "The function was traced on a model under fastlstm.keras.accelerate, so it can run only in "
    "this process. Call fastlstm.keras.restore(model) and trace a new tf.function, or use "
    "model.export."
)
with tf.init_scope():
    _UNTRACKED_VARIABLE = tf.Variable(0.0, False, name="call_fastlstm.keras.restore_before_tracing")


def has_gpu() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def can_run(cell: keras.Layer) -> bool:
    if is_exporting():
        return False
    if tf.__internal__.get_enclosing_xla_context() is not None:
        message = "jit_compile is True, expected False: TensorFlow's XLA cannot call fastlstm."
        warnings.warn(message, stacklevel=2)
        return False
    return True


def exclude_from_compilation[Function](function: Function) -> Function:
    return function


def run_layer(call: EngineCall[tf.Tensor]) -> tuple[tf.Tensor, _Tensors]:
    passes = NumpyPasses(call.config, call.return_sequences)
    hidden_size = call.config.hidden_size
    dtype = tf.as_dtype(call.config.dtype)
    mask = tf.zeros(0, tf.bool) if call.mask is None else call.mask
    _mark_graph_unsaveable()

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def forward(*inputs: tf.Tensor) -> tuple[_Tensors, _GradientFn]:
        leading_shape = list(inputs[0].shape[: 2 if call.return_sequences else 1])
        state_shapes = [[1, leading_shape[0], hidden_size] for _ in call.state]
        shapes = [[*leading_shape, hidden_size], *state_shapes, [None]]
        # The tape is a tensor, so TensorFlow frees it even if no backward pass runs.
        *outputs, tape = _call_numpy(passes.forward, [call.training, mask, *inputs], shapes, dtype)

        def backward(input_gradient: bool, operands: _Tensors) -> _Tensors:
            shapes = [tensor.shape for tensor in (inputs if input_gradient else inputs[1:])]
            function = partial(passes.backward, input_gradient)
            return _call_numpy(function, [tape, mask, *operands], shapes, dtype)

        def compute_gradients(*d_outputs: tf.Tensor) -> _Tensors:
            operands = [*inputs, *map(tf.convert_to_tensor, d_outputs)]
            dx, *d_state_and_weights = _call_nondifferentiable(partial(backward, True), operands)
            if _is_input_data(call.x):  # The graph prunes the first call if dx has no consumer.
                d_state_and_weights = _call_nondifferentiable(partial(backward, False), operands)
            return [dx, *d_state_and_weights]

        return outputs, compute_gradients

    y, *final_state = forward(*map(tf.convert_to_tensor, (call.x, *call.state, *call.weights)))
    return y, final_state


def _call_numpy(
    function: Callable[..., list[Array]],
    inputs: _Tensors,
    output_shapes: Sequence[tf.TensorShape],
    dtype: tf.DType,
) -> _Tensors:
    outputs = tf.numpy_function(function, inputs, [dtype] * len(output_shapes), stateful=False)
    for output, shape in zip(outputs, output_shapes, strict=True):
        output.set_shape(shape)
    return list(outputs)


def _mark_graph_unsaveable() -> None:
    """Makes tf.saved_model.save raise for the function being traced, which calls this process."""
    if tf.inside_function():
        tf.compat.v1.get_default_graph().mark_as_unsaveable(_UNSAVEABLE_MESSAGE)
        # That mark does not propagate out of tf.cond or tf.while_loop. A captured variable does,
        # and saving rejects one that no saved object tracks.
        _UNTRACKED_VARIABLE.read_value()


def _is_input_data(x: tf.Tensor) -> bool:
    """Whether `x` is symbolic and depends on no variable, so that its gradient is rarely used."""
    if not tf.is_symbolic_tensor(x):
        return False
    visited = set()
    stack = [x]
    while stack:
        tensor = stack.pop()
        if tensor.dtype == tf.resource:
            return False
        if tensor.op not in visited:
            visited.add(tensor.op)
            stack += tensor.op.inputs
    return True


def _call_nondifferentiable(function: Callable[[_Tensors], _Tensors], inputs: _Tensors) -> _Tensors:
    """Calls `function` with a gradient that raises. TensorFlow would otherwise assume zero."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def forward(*operands: tf.Tensor) -> tuple[_Tensors, _GradientFn]:
        def compute_gradients(*d_outputs: tf.Tensor) -> _Tensors:
            # It raises at run time, because TensorFlow also traces gradients that it never uses.
            failure = tf.numpy_function(
                _reject_second_derivative, [d_outputs[0]], operands[0].dtype, stateful=False
            )
            return [tf.ones_like(tensor) * tf.reshape(failure, []) for tensor in operands]

        return function(list(operands)), compute_gradients

    return list(forward(*inputs))


def _reject_second_derivative(d_output: Array) -> NoReturn:
    raise ValueError(
        "An accelerated layer has no second derivatives: the derivative order is 2 or higher, "
        "expected 1. Call fastlstm.keras.restore(model)."
    )
