import numpy as np

SMALL_MODEL_SETTINGS = {"hidden_size": 16, "random_state": 0}
SHORT_FIT_SETTINGS = {"epochs": 2, **SMALL_MODEL_SETTINGS}


def make_ramps(sequence_count, seed=0):
    """Noisy ramps of unequal length, with extreme offsets and scales, and either slope sign."""
    rng = np.random.default_rng(seed)
    labels = np.resize(["up", "down"], sequence_count)
    sequences = []
    for label in labels:
        ramp = np.linspace(-1, 1, rng.integers(8, 25)) * (1 if label == "up" else -1)
        noise = rng.normal(size=(len(ramp), 2))
        sequences.append(np.c_[1e9 + ramp + 0.3 * noise[:, 0], 1e-6 * noise[:, 1]])
    return sequences, labels
