"""The boundary to the extension: the only caller of its layers, weights and streams.

Inference first passes its arguments unconverted, which is the fastest path. Only if the extension
declines them are they validated and converted here. Other calls take validated arguments.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import _fastlstm
from _fastlstm import MIN_TOKENS_TO_QUANTIZE, XLA_BACKWARD, XLA_FORWARD, ArrayFormat, SequenceLayout
from fastlstm._core import runtime
from fastlstm._core.activation_names import Activation
from fastlstm._core.checks import call_checks, stream_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, CheckedCall, State, StepSelection
from fastlstm._core.config import Config, Shape

__all__ = [
    "MIN_TOKENS_TO_QUANTIZE",
    "XLA_BACKWARD",
    "XLA_FORWARD",
    "ArrayFormat",
    "NativeGradients",
    "NativeLayer",
    "NativeStream",
    "NativeWeights",
    "OptionalState",
    "QuantizedMatrix",
    "Recording",
    "SequenceLayout",
    "TapeSize",
    "convert_activation",
    "get_parameter_shapes",
    "select_sublayer_names",
]

type StateOf[Part] = Part | tuple[Part, Part]
type OptionalState[Part] = Part | tuple[Part | None, Part | None] | None  # None means zeros.

NUMPY_FORMAT = ArrayFormat()


class QuantizedMatrix(NamedTuple):
    """Element (r, k) is row_scales[r] * integers[r, k] * smoothing_scales[k]."""

    integers: Array  # int16, whatever `bit_count` is
    row_scales: Array
    bit_count: int
    smoothing_scales: Array | None


class Recording(NamedTuple):
    """A forward call that writes a tape. Its backward pass takes the same values."""

    tape: object  # An array or a tensor of saved activations
    input_shape: tuple[int, ...]
    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    return_sequences: bool = True
    seed: int | None = None  # Of the random masks; None outside training
    x: object = None  # The input, unless the tape keeps a copy of it


class TapeSize(NamedTuple):
    """The terms of a tape's length, in elements."""

    per_token: int
    per_early_token: int  # In addition, for each of the first MIN_TOKENS_TO_QUANTIZE tokens
    per_sequence: int
    fixed: int


class NativeGradients[Tensor](NamedTuple):
    x: Tensor | None
    state: StateOf[Tensor]
    parameters: list[Tensor]
    step_norms: Array


class NativeLayer:
    """The engine's programs for one configuration and one ISA, by default the current one."""

    def __init__(self, config: Config, isa: str | None = None) -> None:
        self.config = config
        self._layer = _fastlstm.Layer(
            _convert_config(config),
            isa=isa or runtime.isa,
            is_float64=config.dtype == "float64",
            batch_first=config.batch_first,
        )

    def get_parameter_shapes(self) -> dict[str, Shape]:
        """Returns the shapes by name, in the order in which `bind` takes the parameters."""
        return self._layer.get_parameter_shapes()

    def encode_config(self) -> list[float]:
        """Returns the configuration in the encoding that the XLA handlers decode."""
        return self._layer.encode_config()

    def get_tape_size(self, *, training: bool) -> TapeSize:
        return TapeSize(*self._layer.get_tape_size(training))

    def get_tape_length(self, axes: Axes, *, training: bool, keeps_x: bool) -> int:
        token_count = axes.step_count * axes.batch_size
        return self._layer.get_tape_length(token_count, axes.batch_size, training, keeps_x)

    def allocate_tape(
        self, axes: Axes, steps: StepSelection, *, training: bool, keeps_x: bool
    ) -> Array:
        token_count = steps.count_tokens(axes)
        return self._layer.allocate_tape(token_count, axes.batch_size, training, keeps_x)

    def bind[Tensor](
        self,
        parameters: Sequence[Tensor | QuantizedMatrix],
        *,
        may_change: bool = False,
        array_format: ArrayFormat = NUMPY_FORMAT,
    ) -> NativeWeights:
        """Takes a list of contiguous parameters, and keeps the addresses that they have now.

        Unless they may change, they are packed only once.
        """
        return NativeWeights(self, self._layer.bind(parameters, may_change, array_format))


class NativeWeights:
    """A layer with one set of weights."""

    __slots__ = ("_weights", "layer")

    def __init__(self, layer: NativeLayer, weights: _fastlstm.Weights) -> None:
        self.layer = layer
        self._weights = weights

    def infer_unchecked(
        self,
        x: object,
        state: object,
        lengths: object,
        mask: object,
        reset: object,
        return_sequences: object,
    ) -> tuple[Array, State]:
        """Inference on the arguments of a user's call, in any form that converts to arrays."""
        if result := self._weights.try_infer(x, state, lengths, mask, reset, return_sequences):
            return result
        config = self.layer.config
        call = call_checks.check_call(config, x, state, lengths, mask, reset, return_sequences)
        return self.infer(call.x, call.state, call.steps, return_sequences=call.return_sequences)

    def infer[Tensor](
        self,
        x: Tensor,
        state: OptionalState[Tensor],
        steps: StepSelection,
        *,
        return_sequences: bool = True,
        array_format: ArrayFormat = NUMPY_FORMAT,
    ) -> tuple[Tensor, StateOf[Tensor]]:
        """Returns y and the final state. Raises ValueError if an argument needs converting."""
        lengths, mask, reset = steps
        return self._weights.infer(array_format, x, state, lengths, mask, reset, return_sequences)

    def forward[Tensor](
        self,
        x: Tensor,
        state: OptionalState[Tensor],
        recording: Recording,
        *,
        array_format: ArrayFormat = NUMPY_FORMAT,
    ) -> tuple[Tensor, StateOf[Tensor]]:
        """Like `infer`, but writes `recording.tape`, and applies the masks of `recording.seed`."""
        return self._weights.forward(array_format, x, state, recording)

    def record(
        self, call: CheckedCall, *, seed: int | None, keeps_x: bool = True
    ) -> tuple[Array, State, Recording]:
        """Runs `forward` on arrays, with a new tape."""
        tape = self.layer.allocate_tape(
            call.axes, call.steps, training=seed is not None, keeps_x=keeps_x
        )
        x = None if keeps_x else call.x
        recording = Recording(tape, call.x.shape, *call.steps, call.return_sequences, seed, x)
        y, state = self._weights.forward(NUMPY_FORMAT, call.x, call.state, recording)
        return y, state, recording

    def backward[Tensor](
        self,
        recording: Recording,
        dy: Tensor | None,
        dstate: OptionalState[Tensor],
        *,
        input_gradient: bool,
        step_norms: bool = False,
        array_format: ArrayFormat = NUMPY_FORMAT,
    ) -> NativeGradients[Tensor]:
        return NativeGradients._make(
            self._weights.backward(array_format, recording, dy, dstate, input_gradient, step_norms)
        )

    def read_tape(self, recording: Recording, layer_index: int, name: str) -> Array:
        """Returns the values at each step of the gate `name`, or of the cell state for "c"."""
        return self._weights.read_tape(recording, layer_index, name)


class NativeStream:
    """The state of a stream. Each call passes the layer's current weights."""

    __slots__ = ("_batch_size", "_stream", "_try_step")

    def __init__(self, weights: NativeWeights, batch_size: int) -> None:
        self._batch_size = batch_size
        self._stream = _fastlstm.create_stream(weights._weights, batch_size)
        self._try_step = self._stream.try_step  # Binding a pybind11 method allocates in each call.

    def step(self, weights: NativeWeights, x: object, rows: object, out: Array | None) -> Array:
        y = self._try_step(weights._weights, x, rows, out)
        if y is None:
            arguments = stream_checks.check_step(
                weights.layer.config, self._batch_size, x, rows, out
            )
            y = _select_output(self._try_step(weights._weights, *arguments), out)
        return y

    def advance(
        self,
        weights: NativeWeights,
        x: object,
        rows: object,
        out: Array | None,
        lengths: object,
        mask: object,
        reset: object,
    ) -> Array:
        y = self._stream.try_advance(weights._weights, x, rows, out, lengths, mask, reset)
        if y is None:
            config = weights.layer.config
            arguments, axes = stream_checks.check_chunk(config, self._batch_size, x, rows, out)
            steps = call_checks.check_steps(axes, lengths, mask, reset)
            y = _select_output(self._stream.try_advance(weights._weights, *arguments, *steps), out)
        return y

    def reset(self, rows: Array | None) -> None:
        self._stream.reset(rows)

    def get_state(self) -> State:
        return self._stream.get_state()

    def set_state(self, state: State | None) -> None:
        self._stream.set_state(state)

    def get_capsule(self, weights: NativeWeights) -> object:
        return self._stream.get_capsule(weights._weights)


def _select_output(y: Array | None, out: Array | None) -> Array:
    """Returns the caller's `out` itself, of which the extension has written a view."""
    assert y is not None, "The extension declined validated arguments."
    return y if out is None else out


def convert_activation(activation: Activation) -> _fastlstm.Activation:
    kind = _fastlstm.ActivationKind[activation.name.upper()]
    return _fastlstm.Activation(kind, alpha=activation.alpha, beta=activation.beta)


def _convert_config(config: Config) -> _fastlstm.Config:
    converted = _fastlstm.Config()
    converted.cell = _fastlstm.Cell[config.cell]
    converted.precision = _fastlstm.Precision[(config.precision or "full").upper()]
    converted.peephole = _fastlstm.Peephole[(config.peephole or "none").upper()]
    converted.input_gate = "i" in config.gates
    converted.forget_gate = "f" in config.gates
    converted.output_gate = "o" in config.gates
    for name, value in vars(config).items():
        if isinstance(value, int | float) and name != "batch_first":
            setattr(converted, name, value)
    if not config.has_default_activations:
        for activation in config.activations:
            converted.append_activation(convert_activation(activation))
    return converted


def get_parameter_shapes(config: Config) -> dict[str, Shape]:
    return NativeLayer(config).get_parameter_shapes()


def select_sublayer_names(suffix: str, names: Iterable[str]) -> list[str]:
    """Returns the parameter names that end in `suffix`, without it."""
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
