"""Constrains the tagger's output to well-formed spans, in the BIO, BIOES, BILOU or BMES scheme.

A transition matrix is (tags + 1, tags + 1), and True where the column's tag may follow the row's.
Its last row is the start of a sentence, and its last column the end.
"""

import re

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.ragged import RaggedLayout

BOUNDARY = -1  # The index of a sentence's start and end
_SPAN_TAG = re.compile(r"([BIMEL])([-_].*)?")
_SPAN_ROLES = {"B": "begin", "I": "inside", "M": "inside", "E": "end", "L": "end"}


def infer_transitions(classes: Array, tag_indices: Array, layout: RaggedLayout) -> Array | None:
    """Combines the rules that all training sentences satisfy. None allows every transition."""
    names = [*(str(name).upper() for name in classes), ""]
    is_allowed = np.ones((len(names), len(names)), bool)
    for rule in (_build_span_start_rule(names), _build_closed_span_rule(names)):
        if not len(_find_invalid_sentences(tag_indices, layout, rule)):
            is_allowed &= rule
    return None if is_allowed.all() else is_allowed


def decode_tags(logits: Array, layout: RaggedLayout, is_allowed: Array | None) -> Array:
    """Returns the tag indices of each sentence's most probable path of allowed transitions."""
    tag_indices: Array = logits.argmax(1)
    if is_allowed is None:
        return tag_indices
    for index in _find_invalid_sentences(tag_indices, layout, is_allowed):
        sentence = slice(layout.starts[index], layout.starts[index] + layout.lengths[index])
        if path := _find_viterbi_path(logits[sentence], is_allowed):
            tag_indices[sentence] = path
    return tag_indices


def _build_span_start_rule(names: list[str]) -> Array:
    """I-x, E-x and L-x must follow B-x or I-x."""
    is_allowed = np.ones((len(names), len(names)), bool)
    for column, name in enumerate(names):
        if name.startswith(("I-", "E-", "L-")):
            is_allowed[:, column] = np.isin(names, ["B" + name[1:], "I" + name[1:]])
    return is_allowed


def _build_closed_span_rule(names: list[str]) -> Array:
    """For a span type with a begin tag and an end tag, each span is: begin, any inside, end."""
    roles, span_types = np.array([_parse_tag(name) for name in names]).T
    closed_types = np.intersect1d(span_types[roles == "begin"], span_types[roles == "end"])
    is_closed_type = np.isin(span_types, closed_types)
    leaves_span_open = is_closed_type & np.isin(roles, ["begin", "inside"])
    continues_span = is_closed_type & np.isin(roles, ["inside", "end"])
    has_same_type = span_types[:, None] == span_types
    return np.where(leaves_span_open[:, None], continues_span & has_same_type, ~continues_span)


def _parse_tag(name: str) -> tuple[str, str]:
    """Returns the role and the span type. O, S-x and U-x need no role: they constrain nothing."""
    match = _SPAN_TAG.fullmatch(name)
    return (_SPAN_ROLES[match[1]], match[2] or "") if match else ("", "")


def _find_invalid_sentences(tag_indices: Array, layout: RaggedLayout, is_allowed: Array) -> Array:
    is_nonempty = layout.lengths > 0
    first_tokens = layout.starts[is_nonempty]
    last_tokens = first_tokens + layout.lengths[is_nonempty] - 1
    previous_tags = np.roll(tag_indices, 1)
    previous_tags[first_tokens] = BOUNDARY
    is_valid = is_allowed[previous_tags, tag_indices]
    is_valid[last_tokens] &= is_allowed[tag_indices[last_tokens], BOUNDARY]
    return np.unique(np.arange(len(layout)).repeat(layout.lengths)[~is_valid])


def _find_viterbi_path(logits: Array, is_allowed: Array) -> list[int]:
    """Returns [] if no path is allowed, as for one token and only the tags B and E."""
    penalties = np.where(is_allowed, 0, -np.inf)
    inner_penalties = penalties[:BOUNDARY, :BOUNDARY]
    scores = [logits[0] + penalties[BOUNDARY, :BOUNDARY]]
    for token_logits in logits[1:]:
        scores.append(token_logits + (scores[-1][:, None] + inner_penalties).max(0))
    final_scores = scores.pop() + penalties[:BOUNDARY, BOUNDARY]
    if np.isneginf(final_scores).all():
        return []
    path = [int(final_scores.argmax())]
    while scores:
        path.append(int((scores.pop() + inner_penalties[:, path[-1]]).argmax()))
    return path[::-1]
