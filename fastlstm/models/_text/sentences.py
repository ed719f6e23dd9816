"""Reads the X and y of the tagger."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from fastlstm.models._data.ragged import RaggedLayout, check_equal_lengths
from fastlstm.models._data.tables import check_label_types, get_column_names
from fastlstm.models._text.tokenizer import BYTE_ORDER_MARK

type Sentences = Iterable[str | Iterable[Hashable]]  # Each is a string, or a list of words or tags.


class TaggedSentences(NamedTuple):
    words: list[str]
    tags: list[Hashable]
    layout: RaggedLayout


def read_sentences(X: Sentences) -> tuple[list[str], RaggedLayout]:
    """Returns the words of all sentences in one list, and its layout."""
    sentences = _read_list("X", X)
    are_words = all(isinstance(item, str) and len(item.split()) == 1 for item in sentences)
    if are_words and len(sentences) > 1:
        raise ValueError(
            f"X is a list of {len(sentences)} single words, which may be one sentence or many; "
            "expected a list of sentences. Pass [X] for one, or [[word] for word in X]."
        )
    words, layout = _pack_items("X", sentences)
    return list(map(str, words)), layout


def read_tagged_sentences(X: Sentences, y: Sentences) -> TaggedSentences:
    """Empty sentences are omitted."""
    words, layout = read_sentences(X)
    tags, tag_layout = _pack_items("y", _read_list("y", y))
    if not words:
        raise ValueError(f"X has 0 tokens in {len(layout)} sentences, expected at least 1 token.")
    check_equal_lengths(tag_layout, layout)
    check_label_types(list(set(tags)))
    return TaggedSentences(words, tags, RaggedLayout(layout.lengths[layout.lengths > 0]))


def _read_list(name: str, value: Sentences) -> list[object]:
    is_frame = get_column_names(value) is not None
    if is_frame or isinstance(value, str | bytes | Mapping) or not np.iterable(value):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a list of sentences.")
    return list(value)


def _pack_items(name: str, sentences: list[object]) -> tuple[list[Hashable], RaggedLayout]:
    item_lists = []
    for index, sentence in enumerate(sentences):
        if isinstance(sentence, str):
            sentence = sentence.removeprefix(BYTE_ORDER_MARK).split()
        if isinstance(sentence, bytes) or not isinstance(sentence, Iterable):
            raise TypeError(f"{name}[{index}] is {sentence!r:.40}, expected a list or a string.")
        item_lists.append(list(sentence))
    return list(chain.from_iterable(item_lists)), RaggedLayout(list(map(len, item_lists)))
