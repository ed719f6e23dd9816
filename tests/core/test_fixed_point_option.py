"""The option `precision`: validation, serialization and requantization."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import fastlstm
from tests.core.fixed_point_problems import (
    CELLS,
    PRECISIONS,
    WIDTH,
    copy_with_precision,
    make_default_problem,
)
from tests.support.assertions import (
    assert_bitwise_equal,
)
from tests.support.problems import create_random_layer


@PRECISIONS
@CELLS
def test_precision_round_trips_through_save_and_pickle(tmp_path, cell, precision):
    problem = make_default_problem(cell, precision)
    layer = problem.layer
    assert f"precision={precision!r}" in repr(layer)
    layer.save(tmp_path / "layer")
    for clone in (fastlstm.load(tmp_path / "layer"), pickle.loads(pickle.dumps(layer))):
        assert (clone.precision, clone.dtype) == (precision, np.float32)
        assert_bitwise_equal(clone.state_dict(), layer.state_dict())
        assert_bitwise_equal(replace(problem, layer=clone).train(), problem.train())


@PRECISIONS
def test_loaded_weights_are_requantized(precision):
    problem = make_default_problem("GRU", precision)
    other = create_random_layer("GRU", WIDTH, WIDTH, seed=1)
    problem.train()
    problem.layer.load_state_dict(other.params)
    expected = replace(problem, layer=copy_with_precision(other, precision)).train()
    assert_bitwise_equal(problem.train(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int4"},
        {"precision": "int8", "dtype": "f8"},
        {"precision": "int16", "dtype": "f8"},
    ],
)
def test_unsupported_precision_and_float64_are_rejected(options):
    with pytest.raises(ValueError, match="precision"):
        fastlstm.LSTM(3, 4, **options)
