"""Whole models in scikit-learn's conventions, with defaults that need no tuning."""

from fastlstm._core.extras import require_extra
from fastlstm._core.saving.public_names import set_public_module as _set_public_module

with require_extra("models"):
    from fastlstm.models._forecasting.forecaster import Forecaster
    from fastlstm.models._sequence.classifier import SequenceClassifier
    from fastlstm.models._sequence.regressor import SequenceRegressor
    from fastlstm.models._text.language_model import LanguageModel
    from fastlstm.models._text.tagger import Tagger

__all__ = ["Forecaster", "LanguageModel", "SequenceClassifier", "SequenceRegressor", "Tagger"]

_set_public_module(__name__)
