"""Finds the sequences that share steps, such as sliding windows of one recording."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from fastlstm._core.checks.array_checks import Array
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._sequence.sequences import Sequences

# The prefix that is searched for is a quarter of the median sequence, within these limits.
PREFIXES_PER_SEQUENCE = 4
MIN_PREFIX_LENGTH = 3
MAX_PREFIX_LENGTH = 16
EXTRA_INFORMATION_BITS = 4  # A prefix then matches by chance with a probability below 1/16.
HASH_SHIFT = np.uint64(29)  # Mixes the high bits of a step's hash into the low bits


def find_overlaps(sequences: Sequences) -> sparse.csr_array:
    """Returns a symmetric adjacency matrix: True if the prefix of one occurs in the other."""
    layout = sequences.layout
    prefix_length = int(np.median(layout.lengths)) // PREFIXES_PER_SEQUENCE
    prefix_length = int(np.clip(prefix_length, MIN_PREFIX_LENGTH, MAX_PREFIX_LENGTH))
    step_hashes, window_hashes = _compute_hashes(sequences.steps, prefix_length)
    candidates = _select_informative_prefixes(step_hashes, layout, prefix_length)
    prefix_hashes = pd.Index(window_hashes[layout.starts[candidates]])
    prefix_indices = prefix_hashes.unique().get_indexer(window_hashes)
    is_match = prefix_indices >= 0
    rows = np.arange(len(layout)).repeat(layout.lengths)[is_match]
    columns = candidates[~prefix_hashes.duplicated()][prefix_indices[is_match]]
    shape = (len(layout), len(layout))
    adjacency = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
    return adjacency + adjacency.T


def _compute_hashes(steps: Array, window_length: int) -> tuple[Array, Array]:
    """Hashes each step, and the window that starts at it. The step hashes are zero-padded."""
    bit_patterns = np.nan_to_num(steps).astype(np.float32).view(np.uint32)
    feature_count = steps.shape[1]
    factor_count = max(window_length, feature_count) + 1
    factors = np.random.default_rng(0).integers(2**63, size=factor_count, dtype=np.uint64)
    step_hashes = np.einsum("ij,j->i", bit_patterns, factors[:feature_count])
    step_hashes = (step_hashes ^ step_hashes >> HASH_SHIFT) * factors[-1]
    step_hashes = np.pad(step_hashes, (0, window_length))
    windows = sliding_window_view(step_hashes, window_length)[:-1]
    return step_hashes, windows @ factors[:window_length]


def _select_informative_prefixes(
    step_hashes: Array, layout: RaggedLayout, prefix_length: int
) -> Array:
    """Returns the sequences whose prefix has more bits of information than a step's index."""
    sorted_hashes = np.sort(step_hashes)
    prefixes = step_hashes[layout.starts[:, None] + np.arange(prefix_length)]
    counts = np.searchsorted(sorted_hashes, prefixes, "right") - np.searchsorted(
        sorted_hashes, prefixes
    )
    differs_from_previous = prefixes != np.roll(prefixes, 1, 1)
    information = (np.log2(len(step_hashes) / counts) * differs_from_previous).sum(1)
    is_informative = information > np.log2(len(step_hashes)) + EXTRA_INFORMATION_BITS
    return np.flatnonzero(is_informative & (layout.lengths >= prefix_length))
