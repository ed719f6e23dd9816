"""Pretrained LSTMs with real input data."""

import os

import pytest

from tests.support.frameworks import import_or_skip

MODELS = ["silero", "resemblyzer"]


def load_real_model(data_directory, name):
    """Returns the problem from `benchmarks.accuracy`, with the attributes `layer` and `x`."""
    accuracy = import_or_skip("benchmarks.accuracy")
    if name == "silero":
        return accuracy.load_silero_problem(data_directory)
    wheel_path = os.environ.get("FASTLSTM_RESEMBLYZER")
    if not wheel_path:
        pytest.skip("FASTLSTM_RESEMBLYZER is unset, expected the wheel of Resemblyzer 0.1.4")
    return accuracy.load_resemblyzer_problem(data_directory, wheel_path)
