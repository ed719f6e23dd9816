"""Every parallel plan gives bitwise identical results. tests/native covers the planner."""

import numpy as np
import pytest

import fastlstm
from tests.support.assertions import assert_bitwise_equal
from tests.support.platforms import force_thread_count
from tests.support.problems import create_random_layer, make_problem


def assert_plan_matches_serial(problem, thread_count, expected_split):
    force_thread_count(1)
    inference_results = problem.infer()
    training_results = problem.train()
    force_thread_count(thread_count)
    assert_bitwise_equal(problem.infer(), inference_results)
    assert fastlstm.info()["last_call"]["split"] == expected_split
    problem.layer.forward(problem.x, **problem.keywords)
    assert fastlstm.info()["last_call"]["split"] == expected_split
    assert_bitwise_equal(problem.train(), training_results)


@pytest.mark.parametrize(("thread_count", "batch_size"), [(3, 1), (5, 1), (5, 3)])
@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"reverse": True, "proj_size": 5}])
@pytest.mark.parametrize("extras", [[], ["lengths", "last"], ["lengths", "mask", "reset"]])
def test_layer_pipeline_matches_serial(thread_count, batch_size, options, extras):
    problem = make_problem(
        create_random_layer("LSTM", 12, 12, 10, **options), 333, batch_size, extras
    )
    if "lengths" in extras:
        problem.keywords["lengths"] = np.array([320, 150, 7][:batch_size])
    assert_plan_matches_serial(problem, thread_count, "layers")


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("extras", [[], ["lengths", "mask", "reset", "last"]])
def test_input_projection_on_second_thread_matches_serial(cell, extras):
    problem = make_problem(
        create_random_layer(cell, 16, 16, layer_norm=cell == "GRU"), 500, 1, extras
    )
    if "lengths" in extras:
        problem.keywords["lengths"] = np.array([480])
    assert_plan_matches_serial(problem, 2, "input ahead")


@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}])
@pytest.mark.parametrize("extras", [[], ["lengths", "mask", "reset"], ["lengths", "last"]])
def test_micro_batches_match_whole_batch(options, extras):
    problem = make_problem(create_random_layer("LSTM", 3, 5, 2, **options), 40, 1300, extras)
    inference_results = problem.infer()
    training_results = problem.train()  # Training uses no micro-batches.
    assert_bitwise_equal(
        inference_results, {name: training_results[name] for name in inference_results}
    )


@pytest.mark.parametrize(("batch_size", "hidden_size"), [(1, 600), (300, 20), (9, 150)])
def test_oversubscribed_threads_match_serial(batch_size, hidden_size):
    problem = make_problem(
        create_random_layer("GRU", 7, hidden_size, bidirectional=True), 4, batch_size, ["mask"]
    )
    force_thread_count(1)
    expected = problem.train()
    force_thread_count(128)
    assert_bitwise_equal(problem.train(), expected)


@pytest.mark.parametrize("batch_size", [7, 61, 300])
@pytest.mark.parametrize("extras", [[], ["lengths", "mask", "reset", "last"]])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "int16", "zoneout": 0.1}, {"precision": "int8"}]
)
def test_batch_split_within_one_shard_matches_serial(batch_size, extras, options):
    """With input_size=1500, the weights are too large for a second gradient shard."""
    problem = make_problem(create_random_layer("LSTM", 1500, 64, **options), 11, batch_size, extras)
    force_thread_count(1)
    expected = problem.train()
    force_thread_count(7)
    assert_bitwise_equal(problem.train(), expected)
    plan = fastlstm.info()["last_call"]
    assert plan["split"] == "rows"
    assert plan["threads"] > 4
