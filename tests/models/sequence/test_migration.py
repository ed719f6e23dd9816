from pathlib import Path

import numpy as np

import fastlstm
from fastlstm.models import SequenceRegressor

FIXTURES_DIRECTORY = Path(__file__).parents[2] / "fixtures"


def test_stored_model_of_version_2_reads_trailing_nan_as_missing_values():
    model = fastlstm.load(FIXTURES_DIRECTORY / "version_2" / "classifier.safetensors")
    sequence = np.ones((3, model.n_features_in_))
    padded = np.vstack([sequence, np.full_like(sequence, np.nan)])
    probabilities = model.predict_proba([sequence, padded])
    assert not np.array_equal(*probabilities)


def test_unfitted_state_without_missing_values_gets_only_default_setting():
    state = SequenceRegressor().__getstate__()
    del state["missing_values"]
    model = SequenceRegressor.__new__(SequenceRegressor)
    model.__setstate__(state)
    assert vars(model) == vars(SequenceRegressor())
