"""torch.nn's recurrent modules on fastlstm's engine. docs/pytorch.md is the manual.

fastlstm.torch.enable()  # or accelerate(model), or fastlstm.torch.LSTM for torch.nn.LSTM
"""

from fastlstm._core.extras import require_extra
from fastlstm._core.saving.public_names import set_public_module as _set_public_module

with require_extra("torch"):
    # In a child process of `python -m fastlstm.torch`, importing torch runs a hook that imports
    # `_dispatcher`. So no submodule may be partially initialized at that point.
    import torch as _torch  # noqa: F401

    from fastlstm.torch._dispatcher import disable, enable
    from fastlstm.torch._modules.cells import GRUCell, LSTMCell, RNNCell
    from fastlstm.torch._modules.convert import accelerate, restore
    from fastlstm.torch._modules.layers import GRU, LSTM, RNN
    from fastlstm.torch._modules.quantized import Quantized, quantize
    from fastlstm.torch._threads import use_torch_thread_pool as _use_torch_thread_pool

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "Quantized",
    "RNNCell",
    "accelerate",
    "disable",
    "enable",
    "quantize",
    "restore",
]

_set_public_module(__name__)
_use_torch_thread_pool()
