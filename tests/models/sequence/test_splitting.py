import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fastlstm.models import SequenceRegressor
from fastlstm.models._sequence.sequences import Sequences
from fastlstm.models._sequence.splitting import make_folds, partition_sequences


def make_windows(recordings, stride, length=20):
    return np.concatenate([sliding_window_view(values, length)[::stride] for values in recordings])


def partition_table(X, groups=None):
    sequences = Sequences.from_array(X[..., None])
    return partition_sequences(sequences, np.zeros(len(X)), groups, 0.15, np.random.default_rng(0))


@pytest.mark.parametrize(("count", "steps"), [(1, 2000), (2, 900), (20, 100)])
@pytest.mark.parametrize("stride", [1, 7, 14])
def test_no_window_overlaps_across_split(count, steps, stride):
    rng = np.random.default_rng(0)
    X = rng.permutation(make_windows(rng.normal(size=(count, steps)), stride=stride))
    is_training, is_validation = partition_table(X)
    assert is_validation.mean() > 0.1
    assert is_training.mean() > 0.7
    assert not np.isin(X[is_training], X[is_validation]).any()


def test_coincidental_matches_get_random_split():
    is_training, is_validation = partition_table(
        np.random.default_rng(0).integers(2, size=(400, 12))
    )
    assert (is_training.sum(), is_validation.sum()) == (340, 60)


def test_splits_have_disjoint_groups():
    X, groups = np.random.default_rng(0).normal(size=(200, 5)), np.arange(200) % 10
    is_training, is_validation = partition_table(X, groups)
    assert is_validation.any()
    assert not set(groups[is_training]) & set(groups[is_validation])
    with pytest.raises(ValueError, match=r"groups has shape \(3,\)"):
        SequenceRegressor().fit(X, X[:, 0], groups=list("abc"))


def test_folds_are_grouped_and_stratified():
    rng = np.random.default_rng(0)
    sequences = Sequences.from_array(rng.normal(size=(60, 5, 1)))
    groups = np.arange(60) % 30
    is_rare = np.arange(60) < 3
    folds = make_folds(sequences, groups, is_rare, 3, rng)
    assert sorted(np.concatenate(folds)) == list(range(60))
    assert [len(set(groups[fold])) for fold in folds] == [10, 10, 10]
    assert [is_rare[fold].sum() for fold in folds] == [1, 1, 1]
