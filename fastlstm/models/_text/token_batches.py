"""Splits one long sequence of token indices into batches for truncated backpropagation."""

from collections.abc import Iterator

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import Batch, Epoch

UNKNOWN_INDEX = 0  # The indices of the vocabulary start at 1.
MAX_BATCH_SIZE = 64
MIN_UPDATES_PER_EPOCH = 8  # A short text gets a smaller default batch size.
# Tokens that occur once are masked at this rate, so that the unknown token is learned.
SINGLETON_MASK_RATE = 0.25
MIN_VALIDATION_SEGMENT_LENGTH = 1000  # Each segment starts without context.
LOGITS_PER_BATCH = 2**22  # In inference


def make_training_epoch(tokens: Array, batch_size: int | None, step_count: int) -> Epoch:
    target_count = len(tokens) - 1
    default_size = np.clip(target_count // (step_count * MIN_UPDATES_PER_EPOCH), 1, MAX_BATCH_SIZE)
    segment_count = min(batch_size or int(default_size), target_count)
    singletons = np.flatnonzero(np.bincount(tokens)[tokens] == 1)

    def generate_batches(rng: np.random.Generator) -> Iterator[Batch]:
        masked_tokens = tokens.copy()
        masked_tokens[singletons[rng.random(len(singletons)) < SINGLETON_MASK_RATE]] = UNKNOWN_INDEX
        return _generate_chunks(masked_tokens, segment_count, step_count)

    return Epoch(-(-target_count // (segment_count * step_count)), generate_batches)


def generate_scoring_batches(tokens: Array, max_width: int) -> Iterator[Batch]:
    """Every token has its whole context. `max_width` is the max activations per token."""
    return _generate_chunks(tokens, 1, max(LOGITS_PER_BATCH // max_width, 1))


def generate_validation_batches(tokens: Array, max_width: int) -> Iterator[Batch]:
    """Faster than `generate_scoring_batches`, since it runs several segments in a batch."""
    segment_count = int(np.clip(len(tokens) // MIN_VALIDATION_SEGMENT_LENGTH, 1, MAX_BATCH_SIZE))
    step_count = max(LOGITS_PER_BATCH // (segment_count * max_width), 1)
    return _generate_chunks(tokens, segment_count, step_count)


def _generate_chunks(tokens: Array, segment_count: int, step_count: int) -> Iterator[Batch]:
    """Each batch has the next `step_count` tokens of each of the text's segments."""
    padding = (0, -(len(tokens) - 1) % segment_count)
    x = np.pad(tokens[:-1], padding).reshape(segment_count, -1)
    targets = np.pad(tokens[1:], padding, constant_values=-1).reshape(segment_count, -1)
    for start in range(0, x.shape[1], step_count):
        chunk = slice(start, start + step_count)
        yield Batch(x[:, chunk], targets[:, chunk], keeps_state=start > 0)
