"""Maps words to rows of the tagger's embedding, and an unknown word to the row of its shape."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

import numpy as np

from fastlstm._core.checks.array_checks import Array

UNKNOWN_INDEX = 0  # For a word whose shapes are unknown too
MIN_WORDS_PER_SHAPE = 8
SUFFIX_LENGTH = 2


def compute_word_shapes(word: str) -> tuple[str, str]:
    """Returns a detailed shape (case and suffix, or digits), and a coarser one."""
    if any(map(str.isdigit, word)):
        return f"number {len(word)} {word.isdigit()}", "number"
    case = "lower"
    if word.isupper():
        case = "upper"
    elif word[:1].isupper():
        case = "title"
    return f"{case} {word[-SUFFIX_LENGTH:].lower()}", case


def select_frequent_shapes(vocabulary: list[str]) -> list[str]:
    counts = Counter(chain.from_iterable(map(compute_word_shapes, vocabulary)))
    return [shape for shape, count in counts.items() if count >= MIN_WORDS_PER_SHAPE]


class WordEncoder:
    """The rows of the embedding are UNKNOWN_INDEX, then the shapes, then the words."""

    def __init__(self, vocabulary: list[str], shapes: list[str]) -> None:
        self._first_word_index = 1 + len(shapes)
        self.size = self._first_word_index + len(vocabulary)
        self._shape_indices = {shape: index for index, shape in enumerate(shapes, 1)}
        self._word_indices = {
            word: index for index, word in enumerate(vocabulary, self._first_word_index)
        }
        self._caseless_indices = {
            word.casefold(): index for word, index in self._word_indices.items()
        }

    def encode_words(self, words: Iterable[str]) -> Array:
        return np.fromiter(map(self._get_word_index, words), np.int64)

    def build_fallback_indices(self) -> Array:
        """For each row of the embedding, the row that it would have as an unknown word."""
        shape_indices = map(self._get_shape_index, self._word_indices)
        return np.array([*range(self._first_word_index), *shape_indices])

    def _get_word_index(self, word: str) -> int:
        return (
            self._word_indices.get(word)
            or self._caseless_indices.get(word.casefold())
            or self._get_shape_index(word)
        )

    def _get_shape_index(self, word: str) -> int:
        for shape in compute_word_shapes(word):
            if shape in self._shape_indices:
                return self._shape_indices[shape]
        return UNKNOWN_INDEX
