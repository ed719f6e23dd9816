"""Heat maps of the gate activations in a tape."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.layers.tape import Tape
from fastlstm.plot._figures import create_panels

_GATE_NAMES = {
    "i": "input gate",
    "f": "forget gate",
    "g": "candidate",
    "o": "output gate",
    "r": "reset gate",
    "z": "update gate",
    "n": "candidate",
    "c": "cell state",
}
_SIGNED_LETTERS = "gnc"  # The other activations lie in [0, 1].
_MAX_TICK_COUNT = 80
_MAX_HORIZONTAL_CHARACTERS = 80  # Tick labels with a greater total length are rotated.


def gates(
    tape: Tape, *, row: int = 0, layer: int = 0, labels: Sequence[object] | None = None
) -> Figure:
    """Plots a heat map of units by steps for each gate, and for an LSTM's cell state.

    Args:
        tape: The tape that an LSTM's or a GRU's `forward` returned.
        row: The index of the sequence in the batch.
        layer: The index of the stacked layer.
        labels: A label for each step, such as its token.
    """
    if not isinstance(tape, Tape):
        raise TypeError(f"tape is a {type(tape).__name__}, expected an LSTM's or a GRU's Tape.")
    activations = tape.gates(layer)
    if "f" in activations:
        activations["c"] = tape.cells(layer)
    axes = tape._axes
    row = scalar_checks.validate_integer("row", row, -axes.batch_size, axes.batch_size - 1)
    lengths = tape._recording.lengths
    step_count = axes.step_count if lengths is None else int(lengths[row])
    if not step_count:
        raise ValueError(f"row is {row}, a sequence of length 0, expected at least 1 step.")
    if labels is not None and len(labels) not in (step_count, axes.step_count):
        raise ValueError(f"labels has {len(labels)} items, expected {step_count}, one per step.")

    figure, panels = create_panels(len(activations), panel_height=1.5)
    for ax, (letter, values) in zip(panels, activations.items(), strict=True):
        _draw_heat_map(figure, ax, letter, axes.to_time_major(values)[:step_count, row].T)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    if labels is not None:
        _set_step_labels(panels[-1], list(labels)[:step_count])
    return figure


def _draw_heat_map(figure: Figure, ax: Axes, letter: str, values: Array) -> None:
    if letter in _SIGNED_LETTERS:
        max_abs = np.abs(values[np.isfinite(values)]).max(initial=1)
        image = ax.imshow(values, aspect="auto", cmap="RdBu_r", vmin=-max_abs, vmax=max_abs)
    else:
        image = ax.imshow(values, aspect="auto", cmap="viridis", vmin=0, vmax=1)
    figure.colorbar(image, pad=0.01, aspect=8)
    ax.set_ylabel(f"{_GATE_NAMES[letter]}\nunit")
    ax.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _set_step_labels(ax: Axes, labels: list[object]) -> None:
    stride = math.ceil(len(labels) / _MAX_TICK_COUNT)
    texts = [str(label).replace("\n", "\\n") for label in labels[::stride]]
    needs_rotation = max(map(len, texts)) * len(texts) > _MAX_HORIZONTAL_CHARACTERS
    ax.set_xticks(
        range(0, len(labels), stride),
        texts,
        rotation=90 if needs_rotation else 0,
        parse_math=False,
        usetex=False,
    )
