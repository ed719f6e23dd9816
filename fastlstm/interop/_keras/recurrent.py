"""A wrapper that adds Keras's options to a recurrent layer."""

import warnings
from dataclasses import asdict, replace
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State, StateLike, check_tape
from fastlstm._core.gradients import Gradients
from fastlstm._core.json_type import JsonObject
from fastlstm._core.layers.quantized import Quantized
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.layers.stream import Stream
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm._core.saving.saveable import deserialize, serialize
from fastlstm._keras_semantics.array_outputs import MERGE_MODES
from fastlstm.interop._keras.attributes import ForwardedAttributes
from fastlstm.interop._keras.execution import prepare_call, transform_output
from fastlstm.interop._keras.go_backwards import reverse_time, zero_second_direction
from fastlstm.interop._keras.options import KerasOptions
from fastlstm.interop._keras.stream import RepeatingStream
from fastlstm.interop._keras.tape import KerasTape
from fastlstm.nn._elementwise import Dropout
from fastlstm.nn._members import OutputAdapter


class KerasRecurrent[Output = Array](ForwardedAttributes, OutputAdapter):
    """An LSTM, GRU or RNN that orders, merges and masks its output as Keras does.

    It is called and trained like `layer`, and shares that layer's state and parameters. The
    options below, which `habits` collects, and the layer's options are read-only attributes.
    The type parameter is the type of y: an array, or a pair of arrays with `merge_mode=None`.

    Args:
        layer: The layer to wrap. It is shared, not copied.
        return_sequences: The default of the call's keyword.
        go_backwards: Processes x in reverse, and returns y in that order.
        merge_mode: How two directions are merged: "concat", "sum", "ave", "mul", or None for a
            pair of arrays.
        zero_output_for_mask: If True, the output of a masked step is zero. If False, it repeats
            the latest output since the last reset or the start of the call.
        ignores_mask: In a Sequential, the layer receives the caller's `mask` but none from
            Embedding or Masking, like a layer to which Keras does not propagate that mask.
        dropout: The dropout rate of x in `forward`. All steps share one mask.
    """

    _derived_attributes = ("layer", "habits")

    @overload
    def __init__(
        self: KerasRecurrent[Array],
        layer: Recurrent | Quantized,
        *,
        return_sequences: bool = ...,
        go_backwards: bool = ...,
        merge_mode: str = ...,
        zero_output_for_mask: bool = ...,
        ignores_mask: bool = ...,
        dropout: float = ...,
    ) -> None: ...

    @overload
    def __init__(
        self: KerasRecurrent[tuple[Array, Array]],
        layer: Recurrent | Quantized,
        *,
        return_sequences: bool = ...,
        go_backwards: bool = ...,
        merge_mode: None,
        zero_output_for_mask: bool = ...,
        ignores_mask: bool = ...,
        dropout: float = ...,
    ) -> None: ...

    def __init__(
        self,
        layer: Recurrent | Quantized,
        *,
        return_sequences: bool = True,
        go_backwards: bool = False,
        merge_mode: str | None = "concat",
        zero_output_for_mask: bool = False,
        ignores_mask: bool = False,
        dropout: float = 0.0,
    ) -> None:
        if not isinstance(layer, Recurrent | Quantized):
            raise TypeError(f"layer is a {type(layer).__name__}, expected an LSTM, GRU or RNN.")
        config = layer.config
        if config.reverse:
            raise ValueError(
                "layer has reverse=True, expected False. Pass go_backwards=True instead."
            )
        modes = MERGE_MODES if config.bidirectional else MERGE_MODES[:1]
        self.layer = layer
        self.habits = KerasOptions(
            return_sequences=scalar_checks.validate_bool("return_sequences", return_sequences),
            go_backwards=scalar_checks.validate_bool("go_backwards", go_backwards),
            merge_mode=scalar_checks.validate_choice("merge_mode", merge_mode, modes),
            zero_output_for_mask=scalar_checks.validate_bool(
                "zero_output_for_mask", zero_output_for_mask
            ),
            ignores_mask=scalar_checks.validate_bool("ignores_mask", ignores_mask),
            dropout=scalar_checks.validate_real("dropout", dropout, 0, 1),
        )

    def _select_last_output(self) -> KerasRecurrent:
        return self._replace_options(zero_output_for_mask=False)

    def _select_sequence_output(self) -> KerasRecurrent:
        return self._replace_options(
            return_sequences=True, zero_output_for_mask=True, merge_mode=self.merge_mode or "concat"
        )

    def _replace_options(self, **option_overrides: Any) -> KerasRecurrent:
        view = object.__new__(type(self))
        vars(view).update(vars(self), habits=replace(self.habits, **option_overrides))
        return cast("KerasRecurrent", view)

    def summary(self) -> str:
        """The layer's summary, followed by `habits`, which may change the shape of y."""
        options = ", ".join(f"{name}={value!r}" for name, value in asdict(self.habits).items())
        return f"{self.layer.summary()}\n  habits      {options}"

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool | None = None,
    ) -> tuple[Output, State]:
        """Inference, with the layer's arguments. `lengths` acts as a mask on the padding."""
        config = self.config
        if return_sequences is None:
            return_sequences = self.habits.return_sequences
        x, state, steps, masks, _ = prepare_call(
            config, self.habits, x, state, {"lengths": lengths, "mask": mask, "reset": reset}
        )
        y, final_state = self.layer(x, state, **steps, return_sequences=return_sequences)
        output, _ = transform_output(config, self.habits, y, masks, return_sequences)
        return cast("Output", output), final_state

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool | None = None,
        seed: int | None = None,
    ) -> tuple[Output, State, KerasTape]:
        """Training: like the call, but dropout applies, and a tape is returned too."""
        config = self.config
        options = self.habits
        if config.recurrent_dropout and config.cell != "RNN":
            warnings.warn(
                "With recurrent_dropout, Keras draws a mask for each gate, whereas fastlstm shares "
                "one between the gates. The rates are equal, but the training results differ.",
                stacklevel=2,
            )
        if return_sequences is None:
            return_sequences = options.return_sequences
        x = call_checks.check_input(config, x)
        axes = Axes.from_shape(config, x.shape)
        dropout_scales = None
        if options.dropout:
            ones = np.ones((*axes._replace(step_count=1).shape, config.input_size), self.dtype)
            dropout_scales = Dropout(options.dropout).forward(ones, seed=seed)[0]
            x = x * dropout_scales
        x, state, steps, masks, initial_resets = prepare_call(
            config, options, x, state, {"lengths": lengths, "mask": mask, "reset": reset}
        )
        y, final_state, layer_tape = self.layer.forward(
            x, state, **steps, return_sequences=return_sequences, seed=seed
        )
        output, backward_fns = transform_output(config, options, y, masks, return_sequences)
        tape = KerasTape(
            owner=self.layer,
            go_backwards=options.go_backwards,
            layer_tape=layer_tape,
            axes=axes,
            dropout_scales=dropout_scales,
            output_shape=(2, *output[0].shape) if isinstance(output, tuple) else output.shape,
            backward_fns=backward_fns,
            initial_resets=initial_resets,
        )
        return cast("Output", output), final_state, tape

    def backward(
        self,
        tape: KerasTape,
        dy: ArrayLike | None,
        dstate: StateLike = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients:
        """Returns the gradients of x, the initial state and the weights, as the layer does."""
        check_tape(self.layer, tape, KerasTape)
        if dy is not None:
            dy = array_checks.as_real_array("dy", dy)
            array_checks.check_shape(
                "dy", dy, tape.output_shape, "", "It must have the shape of y."
            )
            for backward_fn in reversed(tape.backward_fns):
                dy = backward_fn(dy)
        grads: Gradients = self.layer.backward(
            tape.layer_tape, dy, dstate, input_gradient=input_gradient
        )
        if tape.go_backwards:
            dx = reverse_time(grads.x, tape.axes) if input_gradient else grads.x
            grads = replace(grads, x=dx, step_norms=grads.step_norms[:, ::-1])
        if tape.initial_resets is not None:
            d_state = zero_second_direction(
                self.config, tape.axes, grads.state, tape.initial_resets
            )
            grads = replace(grads, state=d_state)
        if input_gradient and tape.dropout_scales is not None:
            grads = replace(grads, x=grads.x * tape.dropout_scales)
        return grads

    def stream(self, batch_size: int = 1) -> Stream:
        """Returns a stream that outputs every step, as a call with `return_sequences` does."""
        if self.habits.go_backwards:
            raise ValueError(
                "go_backwards is True, expected False: stream requires a causal layer."
            )
        stream_class = Stream if self.habits.zero_output_for_mask else RepeatingStream
        return stream_class(self.config, self.layer._params, batch_size)

    def quantize(self, precision: Literal["int16", "int8"]) -> KerasRecurrent[Output]:
        """Returns a wrapper with the same options around a quantized copy of the layer."""
        if isinstance(self.layer, Quantized):
            raise AttributeError(
                f"layer is a {type(self.layer).__name__}, expected an LSTM, GRU or RNN that is not "
                "quantized. Call quantize on the floating-point layer."
            )
        quantized = KerasRecurrent(self.layer.quantize(precision), **asdict(self.habits))
        return cast("KerasRecurrent[Output]", quantized)

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        description, tensors = serialize(self.layer)
        return {"layer": description, **asdict(self.habits)}, tensors

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        options = dict(arguments)
        layer = deserialize(options.pop("layer"), tensors)
        KerasRecurrent.__init__(cast("KerasRecurrent", self), layer, **options)

    def __getstate__(self) -> PickledState:
        """Unlike a file, a pickle holds the layer itself, so that a shared one stays shared."""
        return {
            "layer": self.layer,
            "habits": asdict(self.habits),
            "attributes": self._get_extra_attributes(),
        }

    def __setstate__(self, state: PickledState) -> None:
        from fastlstm._migration.states import upgrade_keras_state

        state = upgrade_keras_state(state)
        vars(self).update(
            state["attributes"], layer=state["layer"], habits=KerasOptions(**state["habits"])
        )

    def __repr__(self) -> str:
        defaults = KerasRecurrent.__init__.__kwdefaults__ or {}
        options = [
            f"{name}={value!r}"
            for name, value in asdict(self.habits).items()
            if value != defaults[name]
        ]
        return f"KerasRecurrent({', '.join([repr(self.layer), *options])})"
