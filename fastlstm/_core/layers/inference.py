"""The inference methods of float and quantized layers."""

from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.activation_names import Activation
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State, StateLike
from fastlstm._core.config import Config
from fastlstm._core.layers.stream import Stream
from fastlstm._core.native import NativeWeights
from fastlstm._core.parameters import Parameters


class ConfigField[Value]:
    """A descriptor that exposes a field of a layer's `config` as a read-only attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: InferenceLayer, owner: type | None = None) -> Value:
        if layer is None:  # Class attribute access, as by `help`
            return self
        if self._name not in vars(layer.config):
            raise AttributeError(
                f"{self._name} is used only for initialization, and is not stored."
            )
        value: Value = getattr(layer.config, self._name)
        return value

    def __set__(self, layer: InferenceLayer, value: object) -> NoReturn:
        raise AttributeError(
            f"{self._name} is read-only. Create a layer with {self._name}={value!r:.60}, and copy "
            "the weights with load_state_dict."
        )


class InferenceLayer[StateType: State = State]:
    """A layer that can be called and streamed: the base of Recurrent and Quantized.

    The constructor's arguments are read-only attributes, and the fields of `config`.
    """

    input_size = ConfigField[int]()
    hidden_size = ConfigField[int]()
    num_layers = ConfigField[int]()
    bias = ConfigField[bool]()
    batch_first = ConfigField[bool]()
    dropout = ConfigField[float]()
    bidirectional = ConfigField[bool]()
    reverse = ConfigField[bool]()
    proj_size = ConfigField[int]()
    reset_after = ConfigField[bool]()
    gates = ConfigField[str]()
    coupled = ConfigField[bool]()
    peephole = ConfigField[str | None]()
    cell_clip = ConfigField[float | None]()
    gate_clip = ConfigField[float | None]()
    activations = ConfigField[tuple[Activation, ...]]()
    layer_norm = ConfigField[bool]()
    recurrent_dropout = ConfigField[float]()
    zoneout = ConfigField[float]()
    # These two affect only initialization. Reading or assigning them raises AttributeError.
    seed = ConfigField[int]()
    forget_bias = ConfigField[float]()

    _config: Config
    _params: Parameters[NativeWeights]

    @property
    def config(self) -> Config:
        """The validated arguments of the constructor, as a frozen dataclass."""
        return self._config

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
    ) -> tuple[Array, StateType]:
        """Runs inference, without dropout or a tape. Returns y and the final state.

        Args:
            x: (T, B, I), or (B, T, I) with `batch_first`, or (T, I) for one sequence.
            state: h, or (h, c) for an LSTM, each (L * D, B, H), or (L * D, H) for one
                sequence. None means zeros.
            lengths: (B,) sequence lengths. Padding is never read, and its output is zero.
            mask: Booleans shaped like the first two axes of x. False skips a step: the state is
                unchanged, and the output is zero.
            reset: Booleans of that shape. True zeroes the state before that step.
            return_sequences: If True, y has the leading axes of x and D * H features. If
                False, y is each direction's last output, (B, D * H).
        """
        weights = self._params.snapshot.engine
        # The cell type determines the state's type. A `cast` would add a call to the hot path.
        return weights.infer_unchecked(x, state, lengths, mask, reset, return_sequences)  # type: ignore[return-value]

    def stream(self, batch_size: int = 1) -> Stream[StateType]:
        """Creates a stream, which stores the state of `batch_size` sequences between calls."""
        return Stream(self._config, self._params, batch_size)

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return np.dtype(self._config.dtype)

    @property
    def nonlinearity(self) -> str:
        """The name of an RNN's activation."""
        if self._config.cell != "RNN":
            raise AttributeError(
                f"nonlinearity is defined only for cell RNN, but cell is {self._config.cell}. Use "
                "activations."
            )
        return self._config.activations[0].name
