"""Converts PyTorch's modules to layers."""

from typing import TYPE_CHECKING

from fastlstm._core.extras import require_extra
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.native import get_parameter_shapes
from fastlstm.interop._weights import as_weight_array, get_common_dtype, make_layer

if TYPE_CHECKING:
    import torch


# The quotes let inspect.signature evaluate the annotations without torch.
def from_torch(module: "torch.nn.Module") -> Recurrent:  # noqa: UP037
    """Copies an LSTM, GRU or RNN, or a cell, of `torch.nn` or `fastlstm.torch` into a layer.

    A cell becomes a layer of depth 1, whose `stream().step` corresponds to a call of the cell.
    """
    with require_extra("torch"):
        from torch import nn

        from fastlstm.torch import Quantized, _originals
        from fastlstm.torch._layer_spec import replace_dtype
        from fastlstm.torch._modules.mixins import has_custom_forward
        from fastlstm.torch._modules.options import make_config
        from fastlstm.torch._modules.weights import get_module_weights, make_shape_mismatch_error

    module_types = tuple(_originals.CELL_TYPES)
    if not isinstance(module, module_types):
        submodules = module.named_modules() if isinstance(module, nn.Module) else []
        names = [name for name, submodule in submodules if isinstance(submodule, module_types)]
        hint = f" Pass one of its submodules: {names}." if names else ""
        raise TypeError(
            f"module is a {type(module).__name__}, expected an LSTM, GRU or RNN of PyTorch, or a "
            f"cell.{hint}"
        )
    if isinstance(module, Quantized):
        raise ValueError(
            f"module is a quantized {type(module).__name__}, expected floating-point weights. Call "
            "fastlstm.torch.restore on it first."
        )
    if has_custom_forward(module):
        raise ValueError(
            f"module is a {type(module).__name__} that overrides forward, expected the forward of "
            "its base class: the outputs may differ. If it computes the standard cell, use "
            "from_state_dict."
        )
    if module._forward_pre_hooks or module._forward_hooks:
        raise ValueError(
            f"module has {len(module._forward_pre_hooks)} forward pre-hooks and "
            f"{len(module._forward_hooks)} forward hooks, expected 0: a hook may change the "
            "weights or outputs. Remove them first, for example with "
            "torch.nn.utils.remove_weight_norm or prune.remove."
        )
    config = make_config(module)
    shapes = get_parameter_shapes(config)
    weights = get_module_weights(module, shapes)
    if weights is None:
        raise make_shape_mismatch_error(module, config)
    tensors = {
        name: as_weight_array(name, value) for name, value in zip(shapes, weights, strict=True)
    }
    return make_layer(
        config.cell, tensors, **replace_dtype(config, get_common_dtype(tensors)).get_arguments()
    )
