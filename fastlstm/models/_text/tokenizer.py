"""Splits the language model's text into tokens, and joins sampled tokens into text.

The levels are "char", "word", and "token", which keeps the items of a list and splits a string only
at whitespace.
"""

import re
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
import pandas as pd

from fastlstm.models._data.tables import get_column_names

type Line = str | list[str]
type Text = str | Iterable[str | Iterable[object]]  # A line is a string or a list of tokens.

LEVELS = ["char", "word", "token"]
LINE_END = "\n"
BYTE_ORDER_MARK = "\ufeff"
# A word ends at a space or a punctuation mark. `\w` would also end it at a combining accent.
_PUNCTUATION = r"!-/:-@\[-^`{-~\u00a1\u00ab\u00bb\u00bf\u2010-\u2027\u3001\u3002"
_WORD = re.compile(rf"<\w+>|[^\s{_PUNCTUATION}]+(?:['\u2019-][^\s{_PUNCTUATION}]+)*|\S|\n")
_SPACE_AT_PUNCTUATION = re.compile(r" (?=[\n.,;:!?)])|(?<=[\n(]) ")


def read_lines(name: str, text: Text) -> list[Line]:
    """Each item of a list gets a line end. A single string is one item, and is not changed."""
    if isinstance(text, str):
        return [text]
    is_list = np.iterable(text) and get_column_names(text) is None
    return [_read_line(name, line) for line in (text if is_list else [text])]


def is_token_list(value: object) -> TypeGuard[Iterable[object]]:
    if isinstance(value, np.ndarray | pd.Series):
        return value.ndim == 1
    return isinstance(value, list | tuple)


def contains_token_lists(lines: list[Line]) -> bool:
    return any(isinstance(line, list) and line != [LINE_END] for line in lines)


def tokenize_lines(lines: list[Line], level: str, vocabulary: Sequence[str] = ()) -> Sequence[str]:
    """At level "token", a string is not split within a token of `vocabulary` that has spaces."""
    if level != "token":
        text = _normalize_text("".join(map(_format_line, lines)))
        return text if level == "char" else _WORD.findall(text)
    pattern = _compile_token_pattern(vocabulary)
    tokens: list[str] = []
    for line in lines:
        tokens += pattern.findall(_normalize_text(line)) if isinstance(line, str) else line
    return tokens


def append_tokens(prompt: str, tokens: list[str], level: str) -> str:
    if level == "char":
        return prompt + "".join(tokens)
    ends_with_token = bool(prompt[-1:].strip())
    if level == "word":
        separator = " " if tokens and ends_with_token else ""
        return prompt + _SPACE_AT_PUNCTUATION.sub("", separator + " ".join(tokens))
    parts = [prompt]
    for token in tokens:
        if ends_with_token and token != LINE_END:
            parts.append(" ")
        parts.append(token)
        ends_with_token = token != LINE_END
    return "".join(parts)


def _read_line(name: str, line: object) -> Line:
    if isinstance(line, str):
        return line if line.endswith(LINE_END) else line + LINE_END
    if not is_token_list(line):
        raise TypeError(
            f"{name} contains a {type(line).__name__}, expected a string or a list of lines."
        )
    tokens = list(map(str, line))
    return tokens if tokens[-1:] == [LINE_END] else [*tokens, LINE_END]


def _format_line(line: Line) -> str:
    if isinstance(line, str):
        return line
    return " ".join(line[:-1]).removesuffix(LINE_END) + LINE_END


def _normalize_text(text: str) -> str:
    return text.removeprefix(BYTE_ORDER_MARK).replace("\r\n", LINE_END)


def _compile_token_pattern(vocabulary: Sequence[str]) -> re.Pattern[str]:
    phrases = [token for token in vocabulary if " " in token.strip()]
    phrases.sort(key=len, reverse=True)  # The first alternative that matches is taken.
    alternatives = [rf"{re.escape(phrase)}(?!\S)" for phrase in phrases]
    return re.compile("|".join([*alternatives, r"\S+", LINE_END]))
