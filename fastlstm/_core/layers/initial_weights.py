"""Weight initialization: Glorot uniform for input weights, orthogonal for recurrent weights."""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.config import Config, Shape
from fastlstm._core.native import get_parameter_shapes


def create_initial_weights(
    config: Config, seed: int | None, forget_bias: float
) -> dict[str, Array]:
    # Allocate all parameters first, so that MemoryError is raised before any QR decomposition.
    weights = {
        name: np.zeros(shape, config.dtype) for name, shape in get_parameter_shapes(config).items()
    }
    rng = np.random.default_rng(seed)
    hidden_size = config.hidden_size
    for name, weight in weights.items():
        if name.startswith(("weight_ih", "weight_hr")):
            weight[:] = sample_glorot_uniform(rng, weight.shape)
        elif name.startswith("weight_hh"):
            for gate in np.split(weight, len(config.gate_order)):
                gate[:] = _sample_orthogonal(rng, gate.shape)
        elif name.startswith("gain"):
            weight[:] = 1
        elif name.startswith("bias_ih") and config.coupled:
            weight[:hidden_size] = -forget_bias  # 1 - sigmoid(-b) = sigmoid(b)
        elif name.startswith("bias_ih") and "f" in config.gate_order:
            weight.reshape(-1, hidden_size)[config.gate_order.index("f")] = forget_bias
    return weights


def sample_glorot_uniform(rng: np.random.Generator, shape: Shape) -> Array:
    bound = np.sqrt(6 / sum(shape))
    return rng.uniform(-bound, bound, shape)


def _sample_orthogonal(rng: np.random.Generator, shape: Shape) -> Array:
    q, r = np.linalg.qr(rng.standard_normal(shape))
    # The signs of r's diagonal make the distribution uniform over the orthogonal matrices.
    return np.asarray(q * np.copysign(1, np.diagonal(r)))
