"""The dropout and zoneout masks, bitwise identical to those of csrc/pointwise/dropout.h.

Each element is a hash of (seed, sublayer, batch index, salt, step, unit).
"""

from enum import IntEnum

import numpy as np

from fastlstm._core.checks.array_checks import Array


class Salt(IntEnum):
    """Makes the random masks of one sublayer independent of each other."""

    DROPOUT = 0
    RECURRENT_DROPOUT = 1
    ZONEOUT_H = 2
    ZONEOUT_C = 3


def _mix_key(key: Array, value: Array | int) -> Array:
    """Applies one round of SplitMix64."""
    key = key + (np.atleast_1d(value).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ key >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ key >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(key ^ key >> 31)


def sample_mask(
    rate: float, seed: int, sublayer: int, salt: int, shape: tuple[int, int, int]
) -> Array:
    """Returns booleans of shape (steps, batch, units), each True with probability `rate`."""
    step_count, batch_size, unit_count = shape
    key = _mix_key(_mix_key(np.array([seed], np.uint64), sublayer), np.arange(batch_size)[:, None])
    key = _mix_key(_mix_key(key, salt), np.arange(step_count)[:, None, None])
    bits = np.arange(unit_count, dtype=np.uint32) * np.uint32(0x9E3779B9) + key.astype(np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + (key >> 32).astype(np.uint32)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray((bits ^ bits >> 16) >> 8 < int(rate * 2**24))


def sample_dropout_scales(
    rate: float, seed: int, sublayer: int, salt: int, shape: tuple[int, int, int]
) -> Array:
    """Returns 0 for dropped units and 1 / (1 - rate) for the others, which preserves the mean."""
    return np.where(
        sample_mask(rate, seed, sublayer, salt, shape), 0, 1 / (1 - rate) if rate < 1 else 0
    )
