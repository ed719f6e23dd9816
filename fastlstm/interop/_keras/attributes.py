"""The read-only attributes that KerasRecurrent forwards to its layer and its options."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from fastlstm._core.activation_names import Activation
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config
from fastlstm._core.module import Module
from fastlstm._core.parameters import Parameters


def _forward_attribute(path: str) -> Any:
    """Returns a property that reads the dotted `path`. The attribute's annotation is its type."""

    def reject_assignment(self: object, value: object) -> None:
        name = path.rpartition(".")[2]
        raise AttributeError(
            f"{name} cannot be assigned. Create a new KerasRecurrent, or a new wrapped layer, "
            f"with {name}={value!r:.60}."
        )

    return property(attrgetter(path), reject_assignment)


class ForwardedAttributes(Module):
    """A subclass sets `layer` and `habits`."""

    return_sequences: bool = _forward_attribute("habits.return_sequences")
    go_backwards: bool = _forward_attribute("habits.go_backwards")
    merge_mode: str | None = _forward_attribute("habits.merge_mode")
    zero_output_for_mask: bool = _forward_attribute("habits.zero_output_for_mask")
    ignores_mask: bool = _forward_attribute("habits.ignores_mask")
    dropout: float = _forward_attribute("habits.dropout")

    cell: str = _forward_attribute("layer.config.cell")
    input_size: int = _forward_attribute("layer.config.input_size")
    hidden_size: int = _forward_attribute("layer.config.hidden_size")
    num_layers: int = _forward_attribute("layer.config.num_layers")
    bias: bool = _forward_attribute("layer.config.bias")
    batch_first: bool = _forward_attribute("layer.config.batch_first")
    bidirectional: bool = _forward_attribute("layer.config.bidirectional")
    reverse: bool = _forward_attribute("layer.config.reverse")
    proj_size: int = _forward_attribute("layer.config.proj_size")
    reset_after: bool = _forward_attribute("layer.config.reset_after")
    gates: str = _forward_attribute("layer.config.gates")
    coupled: bool = _forward_attribute("layer.config.coupled")
    peephole: str | None = _forward_attribute("layer.config.peephole")
    cell_clip: float | None = _forward_attribute("layer.config.cell_clip")
    gate_clip: float | None = _forward_attribute("layer.config.gate_clip")
    activations: tuple[Activation, ...] = _forward_attribute("layer.config.activations")
    layer_norm: bool = _forward_attribute("layer.config.layer_norm")
    recurrent_dropout: float = _forward_attribute("layer.config.recurrent_dropout")
    zoneout: float = _forward_attribute("layer.config.zoneout")
    nonlinearity: str = _forward_attribute("layer.nonlinearity")
    # Layers do not store these two arguments. They are declared so that assignment raises.
    seed: int = _forward_attribute("layer.seed")
    forget_bias: float = _forward_attribute("layer.forget_bias")

    config: Config = _forward_attribute("layer.config")
    dtype: np.dtype[np.floating] = _forward_attribute("layer.dtype")
    precision: str | None = _forward_attribute("layer.precision")
    precisions: dict[str, str] = _forward_attribute("layer.precisions")
    fused_weights: Callable[..., tuple[Array, Array]] = _forward_attribute("layer.fused_weights")
    state_dict: Callable[[], dict[str, Array]] = _forward_attribute("layer.state_dict")
    _params: Parameters[object] = _forward_attribute("layer.params")
