"""Maps the gate order, biases, activations and dropout options of Keras's cells to the engine's."""

from collections.abc import Sequence
from types import ModuleType

from fastlstm._core.activation_names import ActivationLike

# `Config.cell` for the name of each Keras layer class. It is the `kind` argument in this module.
CELL_KINDS = {"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN"}

# For each gate in the engine's order, its index in Keras's order. The GRU orders are rzn and zrn.
_KERAS_GATE_INDICES = {"LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2), "RNN": (0,)}

# Keyed by the name in Keras 3.
ACTIVATIONS: dict[str, ActivationLike] = {
    "linear": "identity",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "relu": "relu",
    "elu": "elu",
    "softsign": "softsign",
    "softplus": "softplus",
    "leaky_relu": ("leaky_relu", 0.2),
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
}
KERAS_2_HARD_SIGMOID: ActivationLike = ("hard_sigmoid", 0.2, 0.5)


def count_gates(kind: str) -> int:
    return len(_KERAS_GATE_INDICES[kind])


def reorder_gates[Item](gates: Sequence[Item], kind: str) -> list[Item]:
    """Permutes one item per gate from Keras's gate order to the engine's."""
    return [gates[index] for index in _KERAS_GATE_INDICES[kind]]


def reorder_weight[Tensor](weight: Tensor, kind: str, ops: ModuleType) -> Tensor:
    """Permutes the gate blocks on axis 0 of `weight` from Keras's order to the engine's."""
    if kind != "GRU":  # The other permutations are the identity.
        return weight
    reordered: Tensor = ops.concatenate(reorder_gates(ops.split(weight, count_gates(kind)), kind))
    return reordered


def has_recurrent_bias(kind: str, reset_after: bool) -> bool:
    """Whether `bias` has two rows, bias_ih and bias_hh. Otherwise it is the vector bias_ih."""
    return kind == "GRU" and reset_after


def split_bias[Tensor](bias: Tensor, ops: ModuleType) -> list[Tensor]:
    """Returns [bias_ih, bias_hh] in Keras's gate order. bias_hh is zero if `bias` is a vector."""
    return list(ops.unstack(bias)) if ops.ndim(bias) == 2 else [bias, ops.zeros_like(bias)]


def get_activation_options(kind: str) -> tuple[str, ...]:
    """Returns the name of the Keras option that supplies each item of `Config.activations`."""
    if kind == "RNN":
        return ("activation",)
    if kind == "GRU":
        return "recurrent_activation", "activation"
    return "recurrent_activation", "activation", "activation"


def applies_dropout(kind: str, rate: float) -> bool:
    """LSTMCell and GRUCell ignore a rate of 1, whereas SimpleRNNCell applies it."""
    return rate > 0 and (rate < 1 or kind == "RNN")


def has_per_gate_masks(kind: str, implementation: object) -> bool:
    """Whether the cell draws a separate dropout mask for each gate."""
    return kind != "RNN" and implementation == 1


def applies_recurrent_dropout(kind: str, rate: float, implementation: object) -> bool:
    """LSTMCell and GRUCell ignore `recurrent_dropout` unless `implementation` is 1."""
    is_supported = kind == "RNN" or has_per_gate_masks(kind, implementation)
    return is_supported and applies_dropout(kind, rate)


def is_dropout_ambiguous(kind: str, dropout: float, recurrent_dropout: float) -> bool:
    """At dropout=1, Keras's fused loops zero the input, whereas its cells ignore the rate.

    Which of them runs depends on the back end, the mask and the layer's options.
    """
    return dropout == 1 and not recurrent_dropout and kind != "RNN"
