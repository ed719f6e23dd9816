"""The base class of the trainable layers LSTM, GRU and RNN."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, cast

from numpy.typing import ArrayLike

from fastlstm._core.checks import call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State, StateLike
from fastlstm._core.checks.recorded_options import check_recorded_options
from fastlstm._core.config import Config
from fastlstm._core.gradients import Gradients
from fastlstm._core.json_type import JsonObject
from fastlstm._core.layers.fused_weights import fuse_weights
from fastlstm._core.layers.inference import ConfigField, InferenceLayer
from fastlstm._core.layers.initial_weights import create_initial_weights
from fastlstm._core.layers.quantized import Quantized, quantize
from fastlstm._core.layers.summary import format_summary
from fastlstm._core.layers.tape import Tape
from fastlstm._core.module import Mismatch, Module, validate_tensors
from fastlstm._core.native import NativeLayer, NativeWeights, get_parameter_shapes
from fastlstm._core.parameters import Parameters


class Recurrent[StateType: State = State](InferenceLayer[StateType], Module):
    """The base of LSTM, GRU and RNN. It stores weights but no state, so it is thread-safe."""

    precision = ConfigField[str | None]()

    _cell: ClassVar[str]
    _params: Parameters[NativeWeights]
    _derived_attributes = ("_params", "_config", "_native")

    def _initialize(self, seed: int | None, forget_bias: float = 0.0, **arguments: Any) -> None:
        """Validates a constructor's arguments, and initializes the weights."""
        activations = arguments.pop("activations")
        config = Config(
            self._cell, **arguments, activations=() if activations is None else activations
        )
        if config.dropout and config.num_layers == 1:
            message = (
                f"dropout={config.dropout} applies between layers, so it has no effect with "
                "num_layers=1. Set num_layers >= 2 or dropout=0."
            )
            warnings.warn(message, stacklevel=3)
        forget_bias = scalar_checks.validate_real("forget_bias", forget_bias)
        if forget_bias not in (0, 1) and not (config.bias and "f" in config.gates):
            raise ValueError(
                f"forget_bias={forget_bias} requires bias=True and a forget gate, but "
                f"bias={config.bias} and gates={config.gates!r}."
            )
        seed = scalar_checks.validate_seed(seed)
        self._set_up(config, create_initial_weights(config, seed, forget_bias))

    def _set_up(self, config: Config, weights: dict[str, Array]) -> None:
        native_layer = NativeLayer(config)
        self._config = config
        self._native = native_layer
        self._params = Parameters(weights, lambda arrays: native_layer.bind(list(arrays.values())))

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        return self._config.get_arguments(), self._params.snapshot.arrays

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        config = Config(self._cell, **arguments)
        self._set_up(config, validate_tensors(tensors, get_parameter_shapes(config), config.dtype))

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], strict: bool = True) -> Mismatch:
        check_recorded_options(self._config, getattr(state_dict, "_metadata", {}).get("", {}))
        return super().load_state_dict(state_dict, strict)

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        seed: int | None = None,
    ) -> tuple[Array, StateType, Tape]:
        """Runs the forward pass of training, with dropout and zoneout, and also returns a tape.

        x is (T, B, I), y is (T, B, D * H), and h and c are (L * D, B, H).
        `seed` determines the random masks. With None, each call samples new masks.
        """
        config = self._config
        weights = self._params.snapshot.engine
        call = call_checks.check_call(config, x, state, lengths, mask, reset, return_sequences)
        seed = 0 if seed is None and not config.is_random else scalar_checks.resolve_seed(seed)
        y, final_state, recording = weights.record(call, seed=seed)
        return y, final_state, Tape(weights, recording, call.axes)  # type: ignore[return-value]

    def backward(
        self,
        tape: Tape,
        dy: ArrayLike | None,
        dstate: StateLike = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients[StateType]:
        """Returns the gradients of x, the initial state and the weights of the forward pass.

        Args:
            tape: From this layer's `forward`. It is reusable.
            dy: The gradient of y, in its shape. None means zeros.
            dstate: The gradient of the final state, in its shape. None means zeros.
            input_gradient: False skips the gradient of x, which a first layer does not need.
        """
        if not isinstance(tape, Tape):
            raise TypeError(f"tape is a {type(tape).__name__}, expected the Tape from forward.")
        if tape._weights.layer is not self._native:
            raise ValueError(
                "tape comes from another layer, expected one from this layer's forward."
            )
        config = self._config
        axes = tape._axes
        recording = tape._recording
        dx, d_state, d_params, step_norms = tape._weights.backward(
            recording,
            call_checks.check_output_gradient(config, axes, recording.return_sequences, dy),
            call_checks.check_state(config, axes, dstate, "dstate"),
            input_gradient=scalar_checks.validate_bool("input_gradient", input_gradient),
            step_norms=True,
        )
        params = dict(zip(self._params, d_params, strict=True))
        return Gradients(dx, d_state, params, step_norms)  # type: ignore[arg-type]

    def summary(self) -> str:
        """Returns the axis order, the shapes, and the parameter count with its formula."""
        return format_summary(self._config, repr(self))

    def fused_weights(self, layer: int = 0, direction: int = 0) -> tuple[Array, Array]:
        """Returns w, of shape (I + H, G * H), and b: the pre-activations are [x, h] @ w + b.

        A GRU with `reset_after` has the column blocks r, z, n from x, n from h. Without
        `reset_after`, the block n multiplies r * h instead of h.
        """
        return fuse_weights(self._config, self._params.snapshot.arrays, layer, direction)

    def quantize(self, precision: Literal["int16", "int8"]) -> Quantized[StateType]:
        """Returns an inference-only copy with integer GEMMs. It needs no calibration data."""
        quantized = quantize(self._config, self._params.snapshot.arrays, precision)
        return cast("Quantized[StateType]", quantized)

    def __repr__(self) -> str:
        return self._config.format_call(type(self).__name__)
