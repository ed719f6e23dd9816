"""Predicts a tag for each token of a sentence."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.random import Generator
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from fastlstm import nn
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm.models._base.batches import (
    Batch,
    Dataset,
    Split,
    compute_outputs,
    select_validation_examples,
)
from fastlstm.models._base.estimator import Estimator, unpack_validation_data
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._text.sentences import (
    Sentences,
    TaggedSentences,
    read_sentences,
    read_tagged_sentences,
)
from fastlstm.models._text.transitions import decode_tags, infer_transitions
from fastlstm.models._text.word_shapes import UNKNOWN_INDEX, WordEncoder, select_frequent_shapes

# Training replaces a word seen n times by its shape with probability alpha / (alpha + n).
WORD_DROPOUT_ALPHA = 0.5
SHAPE_DROPOUT_RATE = 0.2  # The fraction of dropped words whose shape is dropped too
# With small initial vectors, the few updates of a rare word outweigh its random initialization.
EMBEDDING_INIT_SCALE = 0.1
MISSING_TAG_INDEX = -1  # The loss ignores it.


@dataclass(kw_only=True, repr=False, eq=False)
class Tagger(Estimator):
    """Tags each token from the whole sentence. docs/models.md lists the settings.

        model = Tagger().fit([["fly", "to", "Oslo"], ...], [["O", "O", "B-destination"], ...])
        model.predict([["fly", "to", "Lima"]])

    A sentence, or its tags, can also be one string with spaces. An unknown word is read in
    another case if that is known, and otherwise by its shape: digits, capitals and suffix.

    Args:
        embedding_size: The width of each word's vector.
    """

    embedding_size: int = 128
    hidden_size: int = 128
    bidirectional: bool = True
    dropout: float = 0.3

    def fit(
        self,
        X: Sentences,
        y: Sentences,
        *,
        validation_data: tuple[Sentences, Sentences] | None = None,
    ) -> Tagger:
        """Early stopping uses `validation_data=(X, y)`, or else a validation split of X."""
        with self._start_fit() as rng:
            self.__dict__.pop("_encoder", None)
            embedding_size = self._get_count("embedding_size")
            sentences = read_tagged_sentences(X, y)
            self.classes_, tag_indices = np.unique(np.array(sentences.tags), return_inverse=True)
            self.allowed_transitions_ = infer_transitions(
                self.classes_, tag_indices, sentences.layout
            )
            self.vocabulary_ = list(dict.fromkeys(sentences.words))
            self.word_shapes_ = select_frequent_shapes(self.vocabulary_)
            split = self._split_sentences(sentences, tag_indices, validation_data, rng)
            network = self._build_network(
                embedding_size, len(self.classes_), rng, vocabulary_size=self._encoder.size
            )
            network.params["0.weight"] = EMBEDDING_INIT_SCALE * network.params["0.weight"]
            self._train(network, split, rng)
        return self

    def predict_proba(self, X: Sentences) -> list[Array]:
        """Returns (tokens, tags) for each sentence, in the order of `classes_`."""
        words, layout = read_sentences(X)
        return layout.split_sequences(nn.softmax(self._compute_logits(words, layout)))

    def predict(self, X: Sentences) -> list[list[Hashable]]:
        words, layout = read_sentences(X)
        return [tags.tolist() for tags in layout.split_sequences(self._predict_tags(words, layout))]

    def score(self, X: Sentences, y: Sentences) -> float:
        """The fraction of tokens that get the correct tag."""
        words, tags, layout = read_tagged_sentences(X, y)
        return float(accuracy_score(tags, self._predict_tags(words, layout)))

    @cached_property
    def _encoder(self) -> WordEncoder:
        return WordEncoder(self.vocabulary_, self.word_shapes_)

    def _predict_tags(self, words: list[str], layout: RaggedLayout) -> Array:
        logits = self._compute_logits(words, layout)
        return np.asarray(self.classes_[decode_tags(logits, layout, self.allowed_transitions_)])

    def _compute_logits(self, words: list[str], layout: RaggedLayout) -> Array:
        check_is_fitted(self)
        tokens = self._encoder.encode_words(words)

        def make_inputs(indices: Array) -> tuple[Array, Array]:
            return layout.pad_sequences(tokens, indices, UNKNOWN_INDEX), layout.lengths[indices]

        return compute_outputs(self.network_, layout, make_inputs, per_step=True)

    def _split_sentences(
        self,
        sentences: TaggedSentences,
        tag_indices: Array,
        validation_data: tuple[Sentences, Sentences] | None,
        rng: Generator,
    ) -> Split:
        layout = sentences.layout
        fraction = self._get_validation_fraction(validation_data)
        is_validation = select_validation_examples(np.zeros(len(layout)), fraction, rng)
        tokens = self._encoder.encode_words(sentences.words)
        training_tokens = tokens[~is_validation.repeat(layout.lengths)]
        token_counts = np.bincount(training_tokens, minlength=self._encoder.size)
        dataset = self._make_dataset(tokens, tag_indices, layout, token_counts)
        validation = self._make_validation_dataset(validation_data, token_counts)
        return self._make_split(dataset, ~is_validation, is_validation, validation)

    def _make_validation_dataset(
        self, validation_data: tuple[Sentences, Sentences] | None, token_counts: Array
    ) -> Dataset | None:
        if validation_data is None:
            return None
        words, tags, layout = read_tagged_sentences(*unpack_validation_data(validation_data))
        tokens = self._encoder.encode_words(words)
        tag_indices = pd.Index(self.classes_).get_indexer(tags)  # -1 for an unknown tag
        return self._make_dataset(tokens, tag_indices, layout, token_counts)

    def _make_dataset(
        self, tokens: Array, tag_indices: Array, layout: RaggedLayout, token_counts: Array
    ) -> Dataset:
        """Training applies word dropout, from which the network learns to tag unknown words."""
        fallback_indices = self._encoder.build_fallback_indices()
        dropout_rates = WORD_DROPOUT_ALPHA / (WORD_DROPOUT_ALPHA + np.maximum(token_counts, 1))

        def make_batch(indices: Array, rng: Generator | None = None) -> Batch:
            x = layout.pad_sequences(tokens, indices, UNKNOWN_INDEX)
            if rng is None:
                x = np.where(token_counts[x] > 0, x, fallback_indices[x])
            else:
                draws = rng.random(x.shape) / dropout_rates[x]  # Below 1 drops the word.
                fallbacks = np.where(draws > SHAPE_DROPOUT_RATE, fallback_indices[x], UNKNOWN_INDEX)
                x = np.where(draws < 1, fallbacks, x)
            targets = layout.pad_sequences(tag_indices, indices, MISSING_TAG_INDEX)
            return Batch(x, targets, layout.lengths[indices])

        return Dataset(layout, make_batch)

    def __getstate__(self) -> PickledState:
        state = super().__getstate__()
        state.pop("_encoder", None)
        return state
