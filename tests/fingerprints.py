"""Prints hashes of outputs and gradients for each ISA, to compare two builds bit by bit."""

import hashlib
from itertools import product

import numpy as np

import fastlstm
from fastlstm._core import runtime
from tests.support.platforms import force_thread_count

LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "dropout": 0.2, "proj_size": 40}),
    ("LSTM", {"layer_norm": True, "peephole": "diagonal", "zoneout": 0.1}),
    ("GRU", {}),
    ("GRU", {"reset_after": False, "activations": ["hard_sigmoid", "softplus"]}),
    ("RNN", {}),
]
NUMBER_FORMATS = [{}, {"dtype": "float64"}, {"precision": "int16"}, {"precision": "int8"}]


def compute_results(layer):
    """Draws only uniform samples, because other distributions depend on the platform's `log`."""
    rng = np.random.default_rng(0)
    layer.load_state_dict(
        {name: rng.uniform(-0.1, 0.1, weight.shape) for name, weight in layer.params.items()}
    )
    x = rng.uniform(-2, 2, (9, 23, layer.input_size))
    lengths = rng.integers(1, 10, 23)
    y, _, tape = layer.forward(x, lengths=lengths, seed=0)
    gradients = layer.backward(tape, y)
    quantized = [layer.quantize(precision)(x)[0] for precision in ("int16", "int8")]
    return [y, gradients.x, *gradients.params.values(), *quantized]


if __name__ == "__main__":
    force_thread_count(2)
    for isa, (cell, options), number_format in product(
        fastlstm.info()["available_isas"], LAYERS, NUMBER_FORMATS
    ):
        runtime.isa = isa
        layer = getattr(fastlstm, cell)(130, 101, **options, **number_format)
        content = b"".join(array.tobytes() for array in compute_results(layer))
        print(isa, hashlib.sha256(content).hexdigest()[:16], layer)
