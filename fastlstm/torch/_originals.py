"""torch.nn's recurrent classes, bound at import time because users may monkey-patch torch.nn."""

from torch import nn
from torch.nn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

__all__ = ["CELL_TYPES", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "get_torch_class"]

# The value of `Config.cell` for each class
CELL_TYPES: dict[type[nn.Module], str] = {
    LSTM: "LSTM",
    GRU: "GRU",
    RNN: "RNN",
    LSTMCell: "LSTM",
    GRUCell: "GRU",
    RNNCell: "RNN",
}


def get_torch_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class of torch.nn from which a recurrent module derives."""
    return next(torch_class for torch_class in CELL_TYPES if isinstance(module, torch_class))
