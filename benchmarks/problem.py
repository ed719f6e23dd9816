"""The weights and inputs of a case, which all backends share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import fastlstm
from benchmarks.cases import Case

type Array = NDArray[np.float32]
type State[Part] = Part | tuple[Part, Part]


@dataclass(frozen=True)
class Problem:
    case: Case
    layer: fastlstm.Recurrent  # The peers load its state_dict().
    x: Array  # (T, B, I)
    dy: Array  # (T, B, D·H)
    state: dict[str, Array]  # "h", and "c" for an LSTM, each (L·D, B, H); empty for a zero state


def create_layer(case: Case, precision: str | None = None) -> fastlstm.Recurrent:
    layer: fastlstm.Recurrent = getattr(fastlstm, case.cell)(
        case.input_size,
        case.hidden_size,
        case.layer_count,
        bidirectional=case.bidirectional,
        precision=precision,
        seed=0,
    )
    return layer


def make_problem(case: Case) -> Problem:
    rng = np.random.default_rng(0)

    def sample_normal(*shape: int) -> Array:
        return rng.standard_normal(shape, dtype=np.float32)

    layer = create_layer(case)
    weights = dict(layer.state_dict())
    if case.data_path is None:
        x = sample_normal(case.step_count, case.batch_size, case.input_size)
        # Most initial biases are zero, so a backend that omits or reorders them would pass.
        for name, weight in weights.items():
            if name.startswith("bias"):
                weights[name] = weight + 0.1 * sample_normal(*weight.shape)
    else:
        with np.load(case.data_path) as archive:
            x = archive["x"]
            weights = {name: archive[name] for name in weights}
    layer.load_state_dict(weights)

    state: dict[str, Array] = {}
    if case.step_count == 1:
        shape = (case.layer_count * case.direction_count, case.batch_size, case.hidden_size)
        state_names = "hc" if case.cell == "LSTM" else "h"
        state = {name: np.tanh(sample_normal(*shape)) for name in state_names}
    dy = sample_normal(case.step_count, case.batch_size, case.direction_count * case.hidden_size)
    return Problem(case, layer, x, dy, state)


def join_state[Part](parts: Sequence[Part]) -> State[Part] | None:
    """Returns the state argument of fastlstm and PyTorch: None, h, or (h, c)."""
    if not parts:
        return None
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def split_state[Part](state: State[Part]) -> dict[str, Part]:
    """Maps "h", and "c" for an LSTM, to the parts of a state of fastlstm or PyTorch."""
    return dict(zip("hc", state, strict=True)) if isinstance(state, tuple) else {"h": state}
