import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastlstm.models import SequenceClassifier, SequenceRegressor
from tests.models.sequence.datasets import SHORT_FIT_SETTINGS, SMALL_MODEL_SETTINGS, make_ramps
from tests.support.assertions import assert_allclose, assert_array_equal


@parametrize_with_checks(
    [
        model_type(epochs=20, learning_rate=0.02, **SMALL_MODEL_SETTINGS)
        for model_type in (SequenceClassifier, SequenceRegressor)
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "repeated rows change the random batches"
    },
)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def test_classifier_learns_thirty_unscaled_sequences_with_text_labels():
    model = SequenceClassifier(random_state=0).fit(*make_ramps(30))
    X, y = make_ramps(200, seed=1)
    assert model.score(X, y) >= 0.97
    probabilities = model.predict_proba(X)
    assert_allclose(probabilities.sum(1), 1)
    assert_array_equal(model.predict_proba(X[3:4])[0], probabilities[3])


def test_classifier_learns_rare_class():
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.03
    X = rng.normal(size=(2000, 15)) + 1.5 * y[:, None]
    predicted = SequenceClassifier(random_state=0).fit(X[:1000], y[:1000]).predict(X[1000:])
    assert predicted[y[1000:]].mean() > 0.85
    assert predicted[~y[1000:]].mean() < 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"cell": "GRU", "cell_options": {"reset_after": False, "zoneout": 0.1}},
        {"cell": "rnn", "num_layers": 2, "bidirectional": False},
        {"cell_options": {"peephole": "full", "proj_size": 8, "dtype": "float64"}},
    ],
)
def test_classifier_learns_with_each_cell(settings):
    model = SequenceClassifier(epochs=30, **settings, **SMALL_MODEL_SETTINGS).fit(*make_ramps(100))
    assert model.score(*make_ramps(100, seed=1)) > 0.9
    config = next(iter(model.network_)).layer.config
    assert config.cell == settings.get("cell", "lstm").upper()
    assert settings.get("cell_options", {}).items() <= config.get_arguments().items()


def test_sample_weight_sets_class_probabilities():
    X, y = np.zeros((200, 3)), np.arange(200) % 2
    model = SequenceClassifier(**SMALL_MODEL_SETTINGS).fit(X, y, sample_weight=1 + 3 * y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(0.8, abs=0.03)


def test_sequences_of_zero_weight_do_not_affect_fit():
    X, y = make_ramps(20)
    clean = SequenceClassifier(epochs=3, **SMALL_MODEL_SETTINGS).fit(X, y)
    noisy = SequenceClassifier(epochs=3, **SMALL_MODEL_SETTINGS).fit(
        [*X, -X[0]], [*y, "up"], [1] * 20 + [0]
    )
    assert_array_equal(noisy.predict_proba(X), clean.predict_proba(X))


@pytest.mark.parametrize(
    ("nullable_dtype", "numpy_dtype"), [("boolean", bool), ("Int64", np.int64)]
)
def test_nullable_labels_keep_their_dtype(nullable_dtype, numpy_dtype):
    y = pd.Series([0, 1] * 4).astype(nullable_dtype)
    assert SequenceClassifier(epochs=1).fit(np.eye(8), y).predict(np.eye(8)).dtype == numpy_dtype


@pytest.mark.parametrize("form", ["per sequence", "two outputs", "per step", "ragged"])
def test_regressor_learns_each_target_format(form):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 12, 2))
    y = 1e6 + 50 * X.cumsum(1)
    y = {"per sequence": y[:, -1, 0], "two outputs": y[:, -1], "per step": y[..., 0]}.get(form, y)
    y[rng.random(y.shape) < 0.1] = np.nan
    if form == "ragged":
        X, y = ([row[: 3 + n % 9] for n, row in enumerate(array)] for array in (X, y))
    model = SequenceRegressor(random_state=0, per_step=form == "per step" or None)
    predicted = model.fit(X[:200], y[:200]).predict(X[200:])
    assert [np.shape(row) for row in predicted] == [np.shape(row) for row in y[200:]]
    errors = np.concatenate([np.ravel(a - b) for a, b in zip(predicted, y[200:], strict=True)])
    assert np.sqrt(np.nanmean(errors**2)) < 25  # The targets' standard deviation is above 100.
    assert model.score(X[200:], y[200:]) > 0.97


def test_pipeline_and_grid_search_accept_ragged_lists():
    steps = (
        FunctionTransformer(lambda X: [s[:, 0] for s in X]),
        SequenceClassifier(**SMALL_MODEL_SETTINGS),
    )
    grid = {"sequenceclassifier__learning_rate": [1e-9, 0.01], "sequenceclassifier__epochs": [20]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2, scoring="neg_log_loss").fit(
        *make_ramps(60)
    )
    assert search.best_params_["sequenceclassifier__learning_rate"] == 0.01


def test_target_of_ambiguous_shape_requires_per_step():
    X = np.random.default_rng(0).normal(size=(20, 4))
    with pytest.raises(ValueError, match="per_step=True or per_step=False"):
        SequenceRegressor().fit(X, X)
    assert not SequenceRegressor(per_step=False, epochs=1).fit(X, X).per_step_


def test_patched_prediction_does_not_depend_on_batch():
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(length, 2)) for length in rng.integers(1, 300, 20)]
    model = SequenceClassifier(epochs=2, random_state=0).fit(X, np.arange(20) % 2)
    assert model.patching_.size > 1
    unbatched_predictions = np.concatenate([model.predict_proba([sequence]) for sequence in X])
    assert_allclose(model.predict_proba(X), unbatched_predictions, rtol=1e-6)


def make_sum_task(sequence_count, signal_scale, noise_scale):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(sequence_count + 300, 8))
    y = signal_scale * X.sum(1) + noise_scale * rng.normal(size=len(X))
    return (X[:sequence_count], y[:sequence_count]), (X[sequence_count:], y[sequence_count:])


@pytest.mark.parametrize("count", [30, 99, 100])
def test_regressor_r2_is_near_zero_on_small_noise_dataset(count):
    training, test = make_sum_task(count, signal_scale=0, noise_scale=1)
    assert SequenceRegressor(**SMALL_MODEL_SETTINGS).fit(*training).score(*test) > -0.1


def test_regressor_learns_signal_from_thirty_sequences():
    training, test = make_sum_task(30, signal_scale=1, noise_scale=0.1)
    assert SequenceRegressor(**SMALL_MODEL_SETTINGS).fit(*training).score(*test) > 0.9


def test_regressor_is_not_shrunk_without_early_stopping():
    training, _ = make_sum_task(30, signal_scale=0, noise_scale=1)
    assert (
        SequenceRegressor(early_stopping=False, **SHORT_FIT_SETTINGS)
        .fit(*training)
        .shrinkage_factors_
        == 1
    )
