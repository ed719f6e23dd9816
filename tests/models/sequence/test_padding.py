import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from fastlstm.models import SequenceClassifier, SequenceRegressor
from tests.models.sequence.datasets import SHORT_FIT_SETTINGS, SMALL_MODEL_SETTINGS
from tests.support.assertions import assert_allclose, assert_array_equal


def make_sequences(feature_shape=(2,), max_length=9):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(length, *feature_shape)) for length in rng.integers(2, max_length, 8)]


def pad_sequences(sequences, length):
    padded = np.full((len(sequences), length, *sequences[0].shape[1:]), np.nan)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


@pytest.mark.parametrize("model_type", [SequenceClassifier, SequenceRegressor])
@pytest.mark.parametrize(
    ("feature_shape", "convert", "max_length"),
    [
        ((2,), np.asarray, 9),
        ((2,), np.asarray, 200),
        ((2,), list, 9),
        ((), np.asarray, 9),
        ((), np.ndarray.tolist, 9),
        ((), lambda table: pd.DataFrame(table).add_prefix("t"), 9),
    ],
)
def test_padding_does_not_affect_fit_or_predict(model_type, feature_shape, convert, max_length):
    X = make_sequences(feature_shape, max_length)
    y = np.arange(8) % 2
    expected = model_type(**SHORT_FIT_SETTINGS).fit(X, y)
    model = model_type(**SHORT_FIT_SETTINGS).fit(convert(pad_sequences(X, max_length + 60)), y)
    assert model.network_.params == expected.network_.params
    method = "predict_proba" if model_type is SequenceClassifier else "predict"
    for length in (max_length, max_length + 60, max_length + 99):
        actual = getattr(model, method)(convert(pad_sequences(X, length)))
        assert_array_equal(actual, getattr(expected, method)(X))


def test_model_of_unpadded_table_accepts_wider_table_only_with_padding():
    X = np.random.default_rng(0).normal(size=(8, 5))
    model = SequenceRegressor(**SHORT_FIT_SETTINGS).fit(X, X[:, 0])
    assert_array_equal(model.predict(pad_sequences(X, 9)), model.predict(X))
    with pytest.raises(ValueError, match=r"pass list\(X\)"):
        model.predict(np.tile(X, 2))


def test_sequence_of_only_nan_does_not_depend_on_its_length():
    model = SequenceRegressor(**SHORT_FIT_SETTINGS).fit(
        [*make_sequences(), np.full((4, 2), np.nan)], range(9)
    )
    predictions = model.predict([np.full((1, 2), np.nan), np.full((7, 2), np.nan)])
    assert predictions[0] == predictions[1]


@pytest.mark.parametrize("bidirectional", [False, True])
def test_per_step_predictions_keep_padded_shape(bidirectional):
    X = make_sequences()
    y = [sequence[:, 0] for sequence in X]
    model = SequenceRegressor(per_step=True, bidirectional=bidirectional, **SHORT_FIT_SETTINGS)
    model.set_params(early_stopping=False)
    expected = clone(model).fit(X, y)
    model.fit(pad_sequences(X, 12), pad_sequences(y, 12))
    predictions = model.predict(pad_sequences(X, 20))
    assert predictions.shape == (8, 20)
    for actual, unpadded in zip(predictions, expected.predict(X), strict=True):
        assert_array_equal(actual[: len(unpadded)], unpadded)
    assert model.score(pad_sequences(X, 20), y) == expected.score(X, y)


def test_target_at_step_without_inputs_is_learned_and_scored():
    X = pad_sequences(np.random.default_rng(0).normal(size=(20, 3, 1)), 6)
    y = np.tile([0, 0, 0, 5, np.nan, np.nan], (20, 1))
    model = SequenceRegressor(per_step=True, epochs=80, **SMALL_MODEL_SETTINGS).fit(X, y)
    assert_allclose(model.predict(X)[:, 3], 5, atol=0.5)
    assert model.score(X, -y) < 0


def test_target_beyond_end_of_its_sequence_is_rejected():
    with pytest.raises(ValueError, match=r"y\[1\] has 4 items, expected 3 like X\[1\]"):
        SequenceRegressor().fit([np.ones(2), np.ones(3)], [[1, 2, np.nan], [1, 2, 3, 4]])
