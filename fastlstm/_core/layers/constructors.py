"""The constructors of the three cells. docs/cells.md gives their equations."""

from collections.abc import Sequence
from typing import Literal

from numpy.typing import DTypeLike

from fastlstm._core.activation_names import ActivationLike
from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import LSTMState
from fastlstm._core.layers.recurrent import Recurrent


class LSTM(Recurrent[LSTMState]):
    """A long short-term memory: c' = f * c + i * g, and h' = o * tanh(c'). The state is (h, c).

    Shapes, gate order, parameter names and the arguments up to `proj_size` are PyTorch's.

        lstm = fastlstm.LSTM(200, 128, batch_first=True, seed=0)
        y, (h, c) = lstm(x)  # (B, T, 200) -> (B, T, 128)

    Args:
        input_size: The number of input features, I.
        hidden_size: The number of hidden units, H.
        num_layers: The number of stacked layers, L.
        bias: Whether the pre-activations have biases.
        batch_first: x and y are (B, T, ...) instead of (T, B, ...). The state is not affected.
        dropout: The dropout rate on the output of each layer except the last, in `forward`.
        bidirectional: Adds a reverse direction, and concatenates both outputs (D = 2).
        proj_size: If not 0, h is projected to this size, which must be less than H.
        reverse: Runs only the reverse direction. The output keeps the order of the input.
        gates: Which of the input, forget and output gates exist. An absent gate is constant 1.
        coupled: Couples the forget gate to the input gate: f = 1 - i.
        peephole: Connects c to the gates, through vectors ("diagonal") or matrices ("full").
        cell_clip: Clips c to this magnitude, as TensorFlow does.
        gate_clip: Clips the pre-activations to this magnitude, as ONNX's `clip` does.
        activations: The functions of the gates, the candidate and the cell output, optionally
            followed by those of the reverse direction. Each is a name or (name, alpha, beta).
        layer_norm: Applies layer normalization to W_ih x, W_hh h and c (Ba et al. 2016).
        recurrent_dropout: The dropout rate on h, with one mask per sequence, in `forward`.
        zoneout: The probability that a unit keeps its previous state. Inference uses the
            expected value.
        forget_bias: The initial bias of the forget gate.
        dtype: float32 or float64. Input of other dtypes is converted.
        precision: "int16" or "int8" runs the forward and backward GEMMs in fixed point where that
            is faster. Everything else stays float32. None computes in `dtype`.
        seed: The seed of the initial weights: Glorot for the input, orthogonal for the state.
    """

    _cell = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        reverse: bool = False,
        gates: str = "ifo",
        coupled: bool = False,
        peephole: Literal["diagonal", "full"] | None = None,
        cell_clip: float | None = None,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        forget_bias: float = 1.0,
        dtype: DTypeLike = "float32",
        precision: Literal["int16", "int8"] | None = None,
        seed: int | None = None,
    ) -> None:
        self._initialize(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            proj_size=proj_size,
            reverse=reverse,
            gates=gates,
            coupled=coupled,
            peephole=peephole,
            cell_clip=cell_clip,
            gate_clip=gate_clip,
            activations=activations,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            forget_bias=forget_bias,
            dtype=dtype,
            precision=precision,
            seed=seed,
        )


class GRU(Recurrent[Array]):
    """A gated recurrent unit: h' = z * h + (1 - z) * n. The state is h.

    The arguments are those of LSTM, with `activations` for the gates and the candidate, and:

    Args:
        reset_after: If True, the reset gate multiplies W_hn h + b_hn, as in PyTorch. If
            False, it multiplies h itself, as in the original paper and by default in ONNX.
    """

    _cell = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        reset_after: bool = True,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        dtype: DTypeLike = "float32",
        precision: Literal["int16", "int8"] | None = None,
        seed: int | None = None,
    ) -> None:
        self._initialize(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            reverse=reverse,
            reset_after=reset_after,
            gate_clip=gate_clip,
            activations=activations,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            dtype=dtype,
            precision=precision,
            seed=seed,
        )


class RNN(Recurrent[Array]):
    """The simple recurrent network: h' = f(W_ih x + b_ih + W_hh h + b_hh). The state is h.

    The arguments are those of LSTM, and:

    Args:
        nonlinearity: f, by default "tanh". For other functions, pass one item in `activations`.
    """

    _cell = "RNN"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        nonlinearity: Literal["tanh", "relu", "sigmoid"] | None = None,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        dtype: DTypeLike = "float32",
        precision: Literal["int16", "int8"] | None = None,
        seed: int | None = None,
    ) -> None:
        if nonlinearity is not None:
            if activations is not None:
                raise ValueError(
                    f"nonlinearity={nonlinearity!r:.60} and activations={activations!r:.60} are "
                    "mutually exclusive, expected only one."
                )
            choices = ["tanh", "relu", "sigmoid"]
            activations = [scalar_checks.validate_choice("nonlinearity", nonlinearity, choices)]
        self._initialize(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            reverse=reverse,
            gate_clip=gate_clip,
            activations=activations,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            dtype=dtype,
            precision=precision,
            seed=seed,
        )
