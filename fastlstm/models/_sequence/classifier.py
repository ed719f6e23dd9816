"""Predicts a label for each sequence."""

from dataclasses import dataclass

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelEncoder

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.tables import TableLike
from fastlstm.models._sequence.estimator import Examples, SequenceEstimator
from fastlstm.models._sequence.inputs import read_inputs
from fastlstm.models._sequence.sequences import Sequences
from fastlstm.models._sequence.targets import read_labels


@dataclass(kw_only=True, repr=False, eq=False)
class SequenceClassifier(ClassifierMixin, SequenceEstimator):  # type: ignore[misc]
    """Gives each sequence a label. docs/models.md lists the settings.

        model = SequenceClassifier(random_state=0).fit(X, y)
        model.predict(X_new), model.predict_proba(X_new)

    X is (N, T, F), (N, T), or a list of (T, F) or (T,) sequences of any lengths. NaN is a missing
    value, and trailing steps that are entirely NaN are padding.

    Args:
        missing_values: The numbers in X that mean NaN: one, a list, or a dict by feature.
    """

    bidirectional: bool = True
    dropout: float = 0.2

    # On a small set, accuracy still rises after overconfidence has increased the validation loss.
    _min_annealing_updates = 200

    def predict_proba(self, X: TableLike) -> Array:
        """Returns (N, classes), in the order of `classes_`."""
        sequences = read_inputs(self, X)
        return nn.softmax(self._compute_outputs(self.network_, self._strip_padding(sequences)))

    def predict(self, X: TableLike) -> Array:
        class_indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[class_indices])

    def _fit_targets(self, X: Sequences, y: TableLike, has_weight: Array) -> tuple[Examples, Array]:
        self.classes_, class_indices = np.unique(read_labels(y, X), return_inverse=True)
        sequences = X.select_sequences(has_weight).strip_padding()
        return Examples(sequences, class_indices[has_weight]), has_weight

    def _encode_examples(self, X: Sequences, y: TableLike) -> Examples:
        class_indices = LabelEncoder().fit(self.classes_).transform(read_labels(y, X))
        return Examples(X.strip_padding(), class_indices)

    def _get_output_size(self) -> int:
        return len(self.classes_)
