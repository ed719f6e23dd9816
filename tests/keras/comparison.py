"""Inputs and comparisons for the tests of accelerated layers against unmodified ones."""

import keras
import numpy as np
from keras import layers, ops

import fastlstm.keras
from tests.support.assertions import assert_close
from tests.support.problems import sample_normal

LAYER_CLASSES = [layers.LSTM, layers.GRU, layers.SimpleRNN]
BATCH_SIZE = 5
STEP_COUNT = 4
TOKENS = np.random.default_rng(0).integers(0, 9, (21, 7)).astype("int32")


def make_input():
    return sample_normal(BATCH_SIZE, STEP_COUNT, 3)


def make_padded_input():
    """The zero steps are at the start, in the middle, at the end, and in a whole sequence."""
    x = make_input()
    x[0, 0] = x[1, 1:3] = x[2, -1] = x[3] = 0
    return x


def build_text_model():
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.SimpleRNN(5, return_sequences=True),
            layers.Bidirectional(layers.LSTM(5)),
            layers.Dense(1),
        ]
    )


def flatten_to_numpy(tree):
    return dict(enumerate(map(ops.convert_to_numpy, keras.tree.flatten(tree))))


def identity(layer):
    return layer


def assert_matches_keras(run, tolerance=1e-5):
    """`run(convert)` creates a layer, passes it through `convert`, and returns its results."""
    keras.utils.set_random_seed(0)
    expected = flatten_to_numpy(run(identity))
    keras.utils.set_random_seed(0)
    assert_close(flatten_to_numpy(run(fastlstm.keras.accelerate)), expected, tolerance)
