"""Run and train LSTMs, GRUs and RNNs quickly on a CPU."""

from fastlstm._core.config import Config
from fastlstm._core.gradients import Gradients
from fastlstm._core.layers.constructors import GRU, LSTM, RNN
from fastlstm._core.layers.quantized import Quantized
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.layers.stream import Stream
from fastlstm._core.layers.tape import Tape
from fastlstm._core.runtime import (
    get_include,
    get_num_threads,
    info,
    release_memory,
    set_num_threads,
)
from fastlstm._core.saving import legacy_modules as _legacy_modules
from fastlstm._core.saving.public_names import set_public_module as _set_public_module
from fastlstm._core.saving.saveable import load

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Config",
    "Gradients",
    "Quantized",
    "Recurrent",
    "Stream",
    "Tape",
    "get_include",
    "get_num_threads",
    "info",
    "load",
    "release_memory",
    "set_num_threads",
]

_set_public_module(__name__)
_legacy_modules.install_legacy_importer()
