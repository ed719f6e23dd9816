"""Predicts the next character, word or token."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Literal, overload

import numpy as np
from numpy.random import Generator
from scipy import fft
from sklearn.utils.validation import check_is_fitted

from fastlstm import Recurrent, nn
from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import Split
from fastlstm.models._base.estimator import Estimator, RandomState, create_generator
from fastlstm.models._base.losses import compute_mean_loss
from fastlstm.models._base.training import MAX_INT32
from fastlstm.models._text import token_batches, tokenizer
from fastlstm.models._text.token_batches import UNKNOWN_INDEX
from fastlstm.models._text.tokenizer import Text

FIRST_TOKEN_INDEX = UNKNOWN_INDEX + 1  # The index of the most frequent token
MIN_EMBEDDING_SIZE = 32
GATE_COUNT = 4  # Of an LSTM, which has the most


@dataclass(kw_only=True, repr=False, eq=False)
class LanguageModel(Estimator):
    """Learns a text, scores others, and generates more. docs/models.md lists the settings.

        model = LanguageModel(epochs=3).fit(text)
        model.perplexity(other_text), model.sample(200, prompt="The ")

    A text is a string, or a list of lines, each a string or a list of tokens.

    Args:
        level: How a string is split: "char"; "word" for words, punctuation and line ends; or
            "token", only at whitespace. If `fit` gets a list of tokens, `level_` is "token".
        embedding_size: The width of each token's vector, unless there are fewer tokens.
        steps: The length of truncated backpropagation. The state persists along the whole text.
        max_vocabulary: Only this many of the most frequent tokens are distinguished.
    """

    level: str = "char"
    embedding_size: int = 200
    hidden_size: int = 128
    # int16 would save 5% of the time, and its loss is slightly higher.
    precision: Literal["auto", "int16", "int8"] | None = None
    steps: int = 20
    max_vocabulary: int = 10_000
    validation_fraction: float = 0.1

    def fit(
        self, text: Text, y: None = None, *, validation_data: Text | None = None
    ) -> LanguageModel:
        """Early stopping uses the text `validation_data`, or else the end of `text`."""
        with self._start_fit() as rng:
            split = self._split_tokens(self._fit_vocabulary(text), validation_data)
            self._train(self._create_network(rng), split, rng)
        return self

    def score(self, text: Text, y: None = None) -> float:
        """The mean log-probability of the text's tokens, in nats: minus the loss."""
        check_is_fitted(self)
        indices = self._encode_text("text", text)
        batches = token_batches.generate_scoring_batches(indices, self._get_max_width())
        return -compute_mean_loss(self.network_, batches)

    def perplexity(self, text: Text) -> float:
        """exp(loss). All tokens outside the vocabulary count as one unknown token."""
        return math.exp(-self.score(text))

    @overload
    def sample(
        self,
        length: int = ...,
        prompt: str = ...,
        *,
        temperature: float = ...,
        random_state: RandomState = ...,
    ) -> str: ...

    @overload
    def sample(
        self,
        length: int = ...,
        prompt: list[str] = ...,
        *,
        temperature: float = ...,
        random_state: RandomState = ...,
    ) -> list[str]: ...

    def sample(
        self,
        length: int = 200,
        prompt: str | list[str] = "",
        *,
        temperature: float = 1.0,
        random_state: RandomState = None,
    ) -> str | list[str]:
        """The prompt and `length` more tokens. Temperature 0 always takes the most likely one.

        If `level_` is "token", `prompt` may be a list of tokens, and the result is then a list.
        """
        check_is_fitted(self)
        length = scalar_checks.validate_integer("length", length, 0, MAX_INT32)
        temperature = scalar_checks.validate_real("temperature", temperature, 0)
        rng = create_generator(random_state)
        context = self._tokenize_prompt(prompt)
        sampled_tokens = self._sample_tokens(context, length, temperature, rng)
        if isinstance(prompt, str):
            return tokenizer.append_tokens(prompt, sampled_tokens, self.level_)
        return [*context, *sampled_tokens]

    def _validate_settings(self) -> None:
        super()._validate_settings()
        if self.bidirectional:
            raise ValueError(
                f"bidirectional is {self.bidirectional!r:.60}, expected False: a language model "
                "must be causal."
            )
        if self._is_reversed():
            raise ValueError(
                "cell_options['reverse'] is True, expected False: a language model must be causal."
            )
        scalar_checks.validate_choice("level", self.level, tokenizer.LEVELS)
        for name in ("embedding_size", "max_vocabulary", "steps"):
            self._get_count(name)

    def _fit_vocabulary(self, text: Text) -> Array:
        """Sets `level_` and `vocabulary_`, and returns the encoded text."""
        lines = tokenizer.read_lines("text", text)
        self.level_ = "token" if tokenizer.contains_token_lists(lines) else self.level
        tokens = tokenizer.tokenize_lines(lines, self.level_)
        _check_not_empty("text", tokens)
        token_counts = Counter(tokens).most_common(self._get_count("max_vocabulary"))
        self.vocabulary_ = [token for token, _ in token_counts]
        return self._encode_tokens(tokens)

    def _encode_text(self, name: str, text: Text) -> Array:
        lines = tokenizer.read_lines(name, text)
        tokens = tokenizer.tokenize_lines(lines, self.level_, self.vocabulary_)
        _check_not_empty(name, tokens)
        return self._encode_tokens(tokens)

    def _encode_tokens(self, tokens: Sequence[str]) -> Array:
        """Returns indices. A line end, or else the most frequent token, is prepended as context."""
        index_by_token = {
            token: index for index, token in enumerate(self.vocabulary_, FIRST_TOKEN_INDEX)
        }
        indices = map(index_by_token.get, tokens, repeat(UNKNOWN_INDEX))
        context_index = index_by_token.get(tokenizer.LINE_END, FIRST_TOKEN_INDEX)
        return np.insert(np.fromiter(indices, np.int32, len(tokens)), 0, context_index)

    def _split_tokens(self, indices: Array, validation_data: Text | None) -> Split:
        validation_count = int(self._get_validation_fraction(validation_data) * (len(indices) - 1))
        training = indices[: len(indices) - validation_count]
        if validation_data is None:
            validation_indices = indices[len(training) - 1 :]
            validation = np.where(
                np.isin(validation_indices, training), validation_indices, UNKNOWN_INDEX
            )
        else:
            validation = self._encode_text("validation_data", validation_data)
        make_epoch = partial(
            token_batches.make_training_epoch, batch_size=self.batch_size, step_count=self.steps
        )
        generate_batches = partial(
            token_batches.generate_validation_batches, validation, self._get_max_width()
        )
        return Split(
            training=make_epoch(training),
            generate_validation_batches=generate_batches if len(validation) > 1 else None,
            combined=make_epoch(indices) if validation_count else None,
        )

    def _get_max_width(self) -> int:
        return max(len(self.vocabulary_), GATE_COUNT * self.embedding_size)

    def _create_network(self, rng: Generator) -> nn.Sequential:
        token_count = FIRST_TOKEN_INDEX + len(self.vocabulary_)
        requested_size = self._get_count("embedding_size")
        # More columns than tokens would add no rank.
        embedding_size = min(requested_size, max(token_count, MIN_EMBEDDING_SIZE))
        network = self._build_network(embedding_size, token_count, rng, vocabulary_size=token_count)
        if embedding_size < requested_size:
            _initialize_narrow_embedding(network, requested_size)
        return network

    def _tokenize_prompt(self, prompt: object) -> Sequence[str]:
        if isinstance(prompt, str):
            return tokenizer.tokenize_lines([prompt], self.level_, self.vocabulary_)
        if self.level_ == "token" and tokenizer.is_token_list(prompt):
            return list(map(str, prompt))
        raise TypeError(
            f"prompt is a {type(prompt).__name__}, expected a string, or a list of tokens if "
            f"level_ is 'token' (it is {self.level_!r})."
        )

    def _sample_tokens(
        self, context: Sequence[str], length: int, temperature: float, rng: Generator
    ) -> list[str]:
        embedding = self.network_[0]
        head = self.network_[-1]
        stream = next(layer for layer in self.network_ if isinstance(layer, Recurrent)).stream()
        h = stream(embedding(self._encode_tokens(context)))[-1]
        sampled_tokens = []
        for _ in range(length):
            logits = head(h)[FIRST_TOKEN_INDEX:]
            # The argmax after Gumbel noise is a sample from the softmax.
            index = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
            sampled_tokens.append(self.vocabulary_[index])
            h = stream.step(embedding(FIRST_TOKEN_INDEX + index))
        return sampled_tokens


def _check_not_empty(name: str, tokens: Sequence[str]) -> None:
    if not tokens:
        raise ValueError(f"{name} is empty, expected at least one token.")


def _initialize_narrow_embedding(network: nn.Sequential, requested_size: int) -> None:
    """Sets large-norm orthogonal rows, which train like random ones of `requested_size` columns."""
    params = network.params
    token_count, embedding_size = params["0.weight"].shape
    vectors = fft.dct(np.eye(token_count, embedding_size), norm="ortho")
    params["0.weight"] = vectors * requested_size / embedding_size**0.5
    input_weight_name = next(name for name in params if name.endswith("weight_ih_l0"))
    params[input_weight_name] = params[input_weight_name] * (embedding_size / requested_size) ** 0.5
