import pickle

import numpy as np
import pytest

from fastlstm.models import SequenceClassifier, SequenceRegressor
from tests.models.sequence.datasets import SHORT_FIT_SETTINGS, SMALL_MODEL_SETTINGS
from tests.support.assertions import assert_array_equal


def test_classifier_learns_rare_spikes():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 60)), np.arange(300) % 10 == 0
    X[y, rng.integers(60, size=y.sum())] = 500
    assert SequenceClassifier(random_state=0).fit(X[:200], y[:200]).score(X[200:], y[200:]) == 1


def make_sum_task(sequence_count):
    X = np.random.default_rng(0).normal(size=(sequence_count, 6, 2))
    return X, X[..., 0].sum(1)


@pytest.mark.parametrize("spikes", [[1e6], [1e6, -1e6, 1e4, 1e5, 1e6]])
def test_regressor_is_robust_to_spikes_in_x_and_y(spikes):
    X, y = make_sum_task(500)
    X[10 : 10 + len(spikes), 2, 0] = spikes
    y[: len(spikes)] = spikes
    model = SequenceRegressor(epochs=15, **SMALL_MODEL_SETTINGS).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.9


@pytest.mark.parametrize(("period", "magnitude"), [(100, 1e6), (20, -100)])
def test_regressor_learns_rare_large_targets_that_x_predicts(period, magnitude):
    X, y = make_sum_task(800)
    X[::period, :, 1] += 4
    y[::period] += magnitude
    model = SequenceRegressor(epochs=20, learning_rate=0.02, **SMALL_MODEL_SETTINGS).fit(
        X[:500], y[:500]
    )
    assert model.score(X[500:], y[500:]) > 0.9


def test_input_outliers_that_coincide_with_extreme_targets_are_not_compressed():
    X, y = make_sum_task(200)
    X[:5, 2, 1] = y[:5] = [100, 200, 300, 400, 500]
    assert SequenceRegressor(**SHORT_FIT_SETTINGS).fit(X, y).compression_ is None
    X[9, 2, 1] = 1e6
    assert SequenceRegressor(**SHORT_FIT_SETTINGS).fit(X, y).compression_ is not None


def test_spike_does_not_determine_input_scale_or_change_factors():
    X = np.random.default_rng(0).normal(size=(40, 100)).cumsum(1)
    y = np.arange(40) % 2
    clean = SequenceClassifier(**SHORT_FIT_SETTINGS).fit(X, y)
    X[0, 50] = 1e6
    model = SequenceClassifier(**SHORT_FIT_SETTINGS).fit(X, y)
    assert model.scaling_.scale == pytest.approx(clean.scaling_.scale, rel=0.1)
    assert model.patching_.change_factors == pytest.approx(clean.patching_.change_factors, rel=0.1)
    restored = pickle.loads(pickle.dumps(model))
    assert_array_equal(restored.predict_proba(X), model.predict_proba(X))
