"""LSTM, GRU and RNN, with torch.nn's signatures, and fastlstm's cell options as keywords."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn
from torch.types import Device

from fastlstm._core.activation_names import ActivationLike
from fastlstm.torch import _originals
from fastlstm.torch._modules.configurable import Configurable
from fastlstm.torch._modules.mixins import AcceleratedLayer, LayerForward, register_replacement
from fastlstm.torch._modules.options import resolve_rnn_activations


class _ConfigurableLayer(AcceleratedLayer, Configurable, nn.RNNBase):
    """Adds the parameters of the cell options to torch.nn's lists of weights."""

    def _init_fastlstm_options(self, arguments: dict[str, object]) -> None:
        super()._init_fastlstm_options(arguments)
        assert self._fastlstm_specs
        spec = self._fastlstm_specs[0]
        self._flat_weights_names = list(spec.weight_names)
        self._all_weights = [
            [name + suffix for name in spec.sublayer_weight_names]
            for _, _, suffix in spec.config.iter_sublayers()
        ]
        self._init_flat_weights()

    def flatten_parameters(self) -> None:
        """Moves the weights into cuDNN's contiguous buffer, if cuDNN supports this layer."""
        specs = self.__dict__.get("_fastlstm_specs")
        if specs and specs[0].aten_operator_name:
            super().flatten_parameters()


@register_replacement
class LSTM(_ConfigurableLayer, _originals.LSTM):
    """torch.nn.LSTM, with the cell options of fastlstm.LSTM as keywords.

    lstm = fastlstm.torch.LSTM(200, 128, batch_first=True, layer_norm=True)
    y, (h, c) = lstm(x, lengths=lengths)  # (B, T, 200) -> (B, T, 128)
    """

    if TYPE_CHECKING:
        forward: LayerForward[tuple[Tensor, Tensor]]  # type: ignore[assignment]
        __call__: LayerForward[tuple[Tensor, Tensor]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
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
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        nn.RNNBase.__init__(
            self,
            "LSTM",
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            proj_size=proj_size,
            device=device,
            dtype=dtype,
        )
        self._init_fastlstm_options(locals())


@register_replacement
class GRU(_ConfigurableLayer, _originals.GRU):
    """torch.nn.GRU, with the cell options of fastlstm.GRU as keywords."""

    if TYPE_CHECKING:
        forward: LayerForward[Tensor]  # type: ignore[assignment]
        __call__: LayerForward[Tensor]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
        reset_after: bool = True,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        nn.RNNBase.__init__(
            self,
            "GRU",
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
        )
        self._init_fastlstm_options(locals())


@register_replacement
class RNN(_ConfigurableLayer, _originals.RNN):
    """torch.nn.RNN, with the cell options of fastlstm.RNN as keywords."""

    if TYPE_CHECKING:
        forward: LayerForward[Tensor]  # type: ignore[assignment]
        __call__: LayerForward[Tensor]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu", "sigmoid"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
        gate_clip: float | None = None,
        activations: Sequence[ActivationLike] | None = None,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        precision: Literal["int16", "int8"] | None = None,
    ) -> None:
        self.nonlinearity = nonlinearity  # As in torch.nn, reset_parameters can read it.
        mode = "RNN_RELU" if nonlinearity == "relu" else "RNN_TANH"
        nn.RNNBase.__init__(
            self,
            mode,
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
        )
        resolved_activations = resolve_rnn_activations(nonlinearity, activations)
        self._init_fastlstm_options(locals() | {"activations": resolved_activations})
