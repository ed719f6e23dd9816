"""LSTMCell, GRUCell and RNNCell: one step of a layer, with bitwise identical results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor
from torch.types import Device

from fastlstm._core.activation_names import ActivationLike
from fastlstm.torch import _originals
from fastlstm.torch._modules.configurable import Configurable
from fastlstm.torch._modules.mixins import AcceleratedCell, CellForward, register_replacement
from fastlstm.torch._modules.options import resolve_rnn_activations


@register_replacement
class LSTMCell(AcceleratedCell, Configurable, _originals.LSTMCell):
    """torch.nn.LSTMCell, with those options of fastlstm.LSTM that apply to one step.

    cell = fastlstm.torch.LSTMCell(200, 128)
    h, c = cell(x_t, (h, c), reset=done)  # (B, 200) -> (B, 128)
    """

    if TYPE_CHECKING:
        forward: CellForward[tuple[Tensor, Tensor]]
        __call__: CellForward[tuple[Tensor, Tensor]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: int = 0,
        gates: str = "ifo",
        coupled: bool = False,
        peephole: Literal["diagonal", "full"] | None = None,
        cell_clip: float | None = None,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        layer_norm: bool = False,
        zoneout: float = 0.0,
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        _originals.LSTMCell.__init__(
            self, input_size, hidden_size, bias=bias, device=device, dtype=dtype
        )
        self._init_fastlstm_options(locals())


@register_replacement
class GRUCell(AcceleratedCell, Configurable, _originals.GRUCell):
    """torch.nn.GRUCell, with those options of fastlstm.GRU that apply to one step."""

    if TYPE_CHECKING:
        forward: CellForward[Tensor]
        __call__: CellForward[Tensor]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        layer_norm: bool = False,
        zoneout: float = 0.0,
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        _originals.GRUCell.__init__(
            self, input_size, hidden_size, bias=bias, device=device, dtype=dtype
        )
        self._init_fastlstm_options(locals())


@register_replacement
class RNNCell(AcceleratedCell, Configurable, _originals.RNNCell):
    """torch.nn.RNNCell, with those options of fastlstm.RNN that apply to one step."""

    if TYPE_CHECKING:
        forward: CellForward[Tensor]
        __call__: CellForward[Tensor]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu", "sigmoid"] = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        zoneout: float = 0.0,
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        _originals.RNNCell.__init__(
            self,
            input_size,
            hidden_size,
            bias=bias,
            nonlinearity=nonlinearity,
            device=device,
            dtype=dtype,
        )
        resolved_activations = resolve_rnn_activations(nonlinearity, activations)
        self._init_fastlstm_options(locals() | {"activations": resolved_activations})
