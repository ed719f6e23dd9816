"""lengths, mask, reset and return_sequences."""

import numpy as np
import pytest

from tests.support.assertions import assert_array_equal, assert_bitwise_equal
from tests.support.problems import create_random_layer, join_state, make_problem, split_state

CELLS = pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])


@CELLS
def test_empty_sequence_preserves_state_and_adds_no_gradient(isa, cell):
    problem = make_problem(create_random_layer(cell, 4, 5, dtype="float64"), 3, 3)
    problem.keywords["lengths"] = [0, 3, 2]
    results = problem.train()
    assert not results["y"][:, 0].any()
    assert not results["dx"][:, 0].any()
    assert_array_equal(results["h"][:, 0], split_state(problem.state)[0][:, 0])
    assert_array_equal(results["dh"][:, 0], split_state(problem.dstate)[0][:, 0])

    layer = problem.layer
    state = [part[:, 1:] for part in split_state(problem.state)]
    dstate = [part[:, 1:] for part in split_state(problem.dstate)]
    tape = layer.forward(problem.x[:, 1:], join_state(state), lengths=[3, 2])[2]
    expected = layer.backward(tape, problem.dy[:, 1:], join_state(dstate)).params
    assert_bitwise_equal({name: results[name] for name in expected}, expected)


@CELLS
@pytest.mark.parametrize("keyword", ["lengths", "mask"])
def test_skipped_steps_are_never_read(isa, cell, keyword):
    problem = make_problem(create_random_layer(cell, 4, 5, 2, bidirectional=True), 8, 6, [keyword])
    baseline = problem.train()
    selection = problem.keywords[keyword]
    skipped = ~selection if keyword == "mask" else np.arange(8)[:, None] >= selection
    assert skipped.any()
    problem.x[skipped] = problem.dy[skipped] = np.nan
    assert_bitwise_equal(problem.train(), baseline)


@CELLS
def test_masked_step_equals_removed_step(cell):
    layer = create_random_layer(cell, 4, 5, 2, bidirectional=True)
    x = np.random.default_rng(0).standard_normal((6, 4))
    mask = np.array([0, 1, 1, 0, 1, 0])
    y, state = layer(x, mask=mask)
    dense_y, dense_state = layer(x[mask == 1])
    assert_array_equal(y[mask == 1], dense_y)
    assert_array_equal(state, dense_state)
    assert not y[mask == 0].any()


@CELLS
@pytest.mark.parametrize("direction", [{}, {"reverse": True}, {"bidirectional": True}])
def test_reset_splits_sequence_into_independent_segments(cell, direction):
    problem = make_problem(create_random_layer(cell, 4, 5, 2, **direction), 6, 2)
    layer = problem.layer
    x = problem.x
    dy = problem.dy
    reset = np.zeros((6, 2), bool)
    reset[3, 0] = True
    y, _, tape = layer.forward(x, reset=reset)
    dx = layer.backward(tape, dy).x
    for segment in (np.s_[:3, 0], np.s_[3:, 0], np.s_[:, 1]):
        expected_y, _, segment_tape = layer.forward(x[segment])
        assert_array_equal(y[segment], expected_y)
        assert_array_equal(dx[segment], layer.backward(segment_tape, dy[segment]).x)


def test_reset_at_first_step_discards_initial_state():
    problem = make_problem(create_random_layer("LSTM", 4, 5), 3, 1)
    problem.keywords["reset"] = [[1], [0], [0]]
    results = problem.train()
    assert_array_equal(results["y"], problem.layer(problem.x)[0])
    assert not results["dh"].any()
    assert not results["dc"].any()


def test_last_output_uses_final_step_of_each_direction():
    layer = create_random_layer("GRU", 4, 5, bidirectional=True)
    x = np.random.default_rng(0).standard_normal((6, 3, 4))
    y = layer(x, lengths=[4, 6, 0])[0]
    last = layer(x, lengths=[4, 6, 0], return_sequences=False)[0]
    assert_array_equal(last[:, :5], y[[3, 5, 0], [0, 1, 2], :5])
    assert_array_equal(last[:, 5:], y[0, :, 5:])
