"""Hypothesis strategies for layers and their inputs."""

from hypothesis import strategies as st

from fastlstm._core.activation_names import DEFAULT_CONSTANTS
from tests.support.problems import create_random_layer, make_problem

SMOOTH_ACTIVATIONS = ["sigmoid", "tanh", "softsign", ("scaled_tanh", 0.8, 1.3)]


ACTIVATION_COUNTS = {"LSTM": 3, "GRU": 2, "RNN": 1}


def optional_value(*values):
    return st.sampled_from([None, None, *values])


@st.composite
def layers(
    draw,
    widths=(1, 3, 7, 16, 21, 50),
    dtype="float64",
    causal=False,
    random=True,
    smooth=False,
    precision=None,
):
    """Draws a layer of any cell type with any valid combination of options.

    `smooth` excludes clips and piecewise activations, whose derivatives are discontinuous.
    """
    cell = draw(st.sampled_from(["LSTM", "LSTM", "GRU", "RNN"]))
    hidden_size = draw(st.sampled_from(widths))
    num_layers = draw(st.integers(1, 3))
    options = {
        "bias": draw(optional_value(False)),
        "batch_first": draw(optional_value(True)),
        "precision": precision,
        "gate_clip": None if smooth else draw(optional_value(1.1)),
        "zoneout": draw(optional_value(0.3)) if random else None,
        "recurrent_dropout": draw(optional_value(0.25)) if random else None,
        "dropout": draw(optional_value(0.4)) if random and num_layers > 1 else None,
    }
    direction = None if causal else draw(optional_value("reverse", "bidirectional"))
    options |= {direction: True} if direction else {}
    if draw(optional_value(True)):
        activation_count = ACTIVATION_COUNTS[cell] * draw(
            st.integers(1, 2 if direction == "bidirectional" else 1)
        )
        # Gates must be bounded, or the state overflows.
        gate_activations = st.sampled_from([*SMOOTH_ACTIVATIONS, "hard_sigmoid"])
        all_activations = st.sampled_from([*DEFAULT_CONSTANTS, ("elu", 0.7), ("affine", 0.5, 0.1)])
        if smooth:
            gate_activations = all_activations = st.sampled_from(SMOOTH_ACTIVATIONS)
        is_gate = [
            cell != "RNN" and index % ACTIVATION_COUNTS[cell] == 0
            for index in range(activation_count)
        ]
        options["activations"] = [
            draw(gate_activations if is_bounded else all_activations) for is_bounded in is_gate
        ]
    # With 3 units or fewer, layer normalization amplifies rounding errors without bound.
    if cell != "RNN" and hidden_size > 3:
        options["layer_norm"] = draw(optional_value(True))
    if cell == "GRU":
        options["reset_after"] = draw(st.booleans())
    if cell == "LSTM":
        gates = draw(st.sampled_from(["ifo"] * 5 + ["", "i", "f", "o", "if", "io", "fo"]))
        options |= {
            "gates": gates,
            "coupled": draw(optional_value(True)) if "if" in gates else None,
            "peephole": draw(optional_value("diagonal", "full")) if gates else None,
            "cell_clip": None if smooth else draw(optional_value(0.7)),
            "proj_size": draw(optional_value(hidden_size // 2, hidden_size - 1)),
        }
    options = {name: value for name, value in options.items() if value is not None}
    input_size = draw(st.sampled_from(widths)) + 1
    seed = draw(st.integers(0, 999))
    return create_random_layer(
        cell, input_size, hidden_size, num_layers, dtype=dtype, seed=seed, **options
    )


@st.composite
def problems(draw, layer_strategy, batch_sizes=(None, 0, 1, 2, 5, 9), step_counts=(0, 1, 2, 4, 7)):
    return make_problem(
        draw(layer_strategy),
        draw(st.sampled_from(step_counts[::-1])),
        draw(st.sampled_from(batch_sizes[::-1])),
        draw(st.sets(st.sampled_from(["lengths", "mask", "reset", "last"]))),
        draw(st.integers(0, 999)),
    )
