"""Config.gate_masks: the input contains each gate's features and its mask for h."""

from dataclasses import replace

import numpy as np
import pytest

from fastlstm._core import runtime
from fastlstm._core.config import Config
from fastlstm._core.native import NativeLayer
from tests.support.assertions import assert_bitwise_equal, assert_close
from tests.support.platforms import force_thread_count, requires_int16_kernels
from tests.support.problems import assert_matches_reference, create_random_layer, make_problem

CELLS = pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"bias": False, "reverse": True, "activations": ["sigmoid", "elu", "softsign"]}),
        ("GRU", {"batch_first": True}),
        ("GRU", {"reset_after": False}),
        ("RNN", {}),
    ],
)


def make_layer(cell, feature_count, hidden_size, **options):
    layer = create_random_layer(cell, feature_count, hidden_size, **options)
    input_size = len(layer.config.gate_order) * (feature_count + hidden_size)
    layer._set_up(replace(layer.config, input_size=input_size, gate_masks=True), layer.state_dict())
    return layer


@CELLS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("feature_count", "hidden_size", "extras"),
    [(1, 5, []), (16, 32, ["last"]), (7, 21, ["lengths", "mask", "reset"])],
)
def test_results_match_reference(isa, cell, options, dtype, feature_count, hidden_size, extras):
    layer = make_layer(cell, feature_count, hidden_size, dtype=dtype, **options)
    problem = make_problem(layer, 11, 9, extras)
    assert_matches_reference(problem, problem.infer())
    assert_matches_reference(problem, problem.train())


@CELLS
@pytest.mark.parametrize("batch_size", [1, 70])
def test_results_are_bitwise_identical_for_any_thread_count(cell, options, batch_size):
    problem = make_problem(make_layer(cell, 150, 70, **options), 30, batch_size)
    force_thread_count(1)
    expected = problem.train()
    force_thread_count(4)
    assert_bitwise_equal(problem.train(), expected)


@requires_int16_kernels
@CELLS
def test_int16_is_close_to_reference(cell, options):
    problem = make_problem(make_layer(cell, 130, 130, precision="int16", **options), 9, 20)
    assert_close(problem.train(), problem.train_with_reference(), 1e-3)


@CELLS
def test_masks_of_ones_match_unmasked_output(cell, options):
    problem = make_problem(create_random_layer(cell, 3, 5, **options), 4, 2)
    block = np.concatenate([problem.x, np.ones((*problem.x.shape[:2], 5), "float32")], axis=2)
    layer = make_layer(cell, 3, 5, **options)
    masked = replace(problem, layer=layer, x=np.tile(block, len(layer.config.gate_order)))
    assert_close(masked.infer(), problem.infer(), 1e-6)


@pytest.mark.parametrize(
    ("input_size", "options", "message"),
    [
        (33, {}, r"input_size is 33, but gate_masks requires 4 \* \(features \+ 5\)"),
        (20, {}, "input_size is 20"),
        (32, {"num_layers": 2}, "num_layers is 2, expected 1 because gate_masks"),
        (32, {"peephole": "full"}, "peephole is 2, expected 0 because gate_masks"),
    ],
)
def test_invalid_configuration_is_rejected(input_size, options, message):
    with pytest.raises(ValueError, match=message):
        NativeLayer(Config("LSTM", input_size, 5, gate_masks=True, **options), runtime.isa)
