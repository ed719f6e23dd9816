"""From the simple RNN to the peephole LSTM, on a task with long-range dependencies.

Without a file, the task is to add the two marked numbers among 100. See docs/ladder.md.
"""

import argparse
import string
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

from fastlstm import GRU, LSTM, RNN, nn, plot

sys.path.insert(0, str(Path(__file__).parent))  # runpy.run_path does not add this directory.
import csv_reader

HIDDEN_SIZE = 32
BATCH_SIZE = 32
# The mean sign of a column's differences is 0 for independent rows, and near 1 for an index.
MAX_MEAN_CHANGE_SIGN = 0.8
VARIANTS = {
    "simple RNN (sigmoid)": (RNN, {"nonlinearity": "sigmoid"}),
    "standard RNN (tanh)": (RNN, {}),
    "additive memory": (LSTM, {"gates": ""}),
    "+ input gate": (LSTM, {"gates": "i"}),
    "+ output gate": (LSTM, {"gates": "io"}),
    "+ forget gate": (LSTM, {"forget_bias": 3}),
    "+ peepholes": (LSTM, {"forget_bias": 3, "peephole": "diagonal"}),
    "GRU": (GRU, {}),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "file", nargs="?", help="CSV with a header; each row a sequence, then its target"
)
parser.add_argument(
    "--steps", nargs=2, metavar=("FIRST", "LAST"), help="the range of columns of a sequence"
)
parser.add_argument("--target", help="the column of targets; by default the one after the steps")
parser.add_argument("--updates", type=int, default=3000)
parser.add_argument("--pictures", type=Path, default=Path(), help="the directory for two plots")
csv_reader.add_format_options(parser)
options = parser.parse_args()


def may_be_index(column: pd.Series) -> bool:
    """Whether the numbers are nearly sorted or are distinct integers, as ids and times are."""
    changes = column.diff()
    is_sorted = abs(np.sign(changes[changes != 0]).mean()) > MAX_MEAN_CHANGE_SIGN
    return is_sorted or (column.is_unique and (column % 1 == 0).all())


def validate_default_layout(numbers: pd.DataFrame, steps: list[str]) -> None:
    """Rejects a file in which a column may be neither a step nor the target."""
    ambiguous_columns = [
        name for name in numbers if name != options.target and may_be_index(numbers[name])
    ]
    # If the steps are numbered, as x1, x2 and x3 are, all of them have the same prefix.
    prefixes = pd.Series(steps, steps).str.rstrip(string.digits)
    if not prefixes.is_unique:
        ambiguous_columns += list(prefixes.index[prefixes != prefixes.mode()[0]])
    if ambiguous_columns:
        raise ValueError(
            f"column {ambiguous_columns[0]!r} may be an index, or be out of order; expected only "
            "the steps and then the target. Pass --steps FIRST LAST and --target NAME"
        )


def select_layout(table: pd.DataFrame) -> tuple[list[str], str]:
    """Returns the columns of the steps, and the column of the target."""
    names = list(table)
    target = options.target and csv_reader.find_column(table, options.target, "--target")
    if not options.steps:
        target = target or names[-1]
        return [name for name in names if name != target], target
    first, last = (
        names.index(csv_reader.find_column(table, name, "--steps")) for name in options.steps
    )
    return names[first : last + 1], target or names[min(last + 1, len(names) - 1)]


def read_sequences() -> tuple[np.ndarray, np.ndarray]:
    """Returns the sequences as (rows, steps, 1), and the targets as (rows, 1)."""
    table = csv_reader.read_table(options)
    names = table.columns
    is_numbered = names.str.isdecimal().all() and set(np.diff(names.astype(int))) == {1}
    if csv_reader.match_numbers(names).all() and not is_numbered:
        raise ValueError(
            f"the first row is {list(names)!r:.200}, expected a header. {csv_reader.LAYOUT_HINT}"
        )
    steps, target = select_layout(table)
    hint = "Check --steps, --target and --separator"
    if not steps:
        raise ValueError(f"the file has 0 step columns, expected at least 1. {hint}")
    if target in steps:
        raise ValueError(
            f"the target {target!r:.60} is also a step column, expected a separate column. {hint}"
        )
    try:
        numbers = csv_reader.parse_columns(table[[*steps, target]], options.decimal)
    except ValueError as error:
        raise ValueError(f"{error}\n--steps and --target select the columns to read.") from error
    for name in numbers:
        if missing_count := numbers[name].isna().sum():
            raise ValueError(
                f"column {name!r:.60} is missing in {missing_count} of {len(numbers)} rows, "
                "expected a number in each row"
            )
    if not options.steps:
        validate_default_layout(numbers, steps)
    return numbers[steps].to_numpy(float)[..., None], numbers[[target]].to_numpy(float)


def make_adding_problem(sequence_count=20_000, step_count=100):
    """Each step has a value and a marker. Each half of a sequence has one marked step."""
    rng = np.random.default_rng(0)
    values = rng.uniform(-1, 1, (sequence_count, step_count))
    markers = np.zeros_like(values)
    for offset in (0, step_count // 2):
        marked_steps = offset + rng.integers(step_count // 2, size=sequence_count)
        markers[np.arange(sequence_count), marked_steps] = 1
    return np.stack([values, markers], axis=2), (values * markers).sum(axis=1, keepdims=True)


def standardize_array(array, training_count):
    training_rows = array[:training_count]
    return (array - training_rows.mean()) / (training_rows.std() or 1)


def build_model(layer_type, settings, recurrent_gain=1):
    layer = layer_type(X.shape[2], HIDDEN_SIZE, batch_first=True, seed=0, **settings)
    layer.params["weight_hh_l0"] = recurrent_gain * layer.params["weight_hh_l0"]
    if settings.get("gates") in ("i", "io"):
        # Without a forget gate, c accumulates noise unless the input gate starts near 0.
        bias = layer.params["bias_ih_l0"].copy()
        bias[:HIDDEN_SIZE] = -5
        layer.params["bias_ih_l0"] = bias
    return nn.Sequential(nn.Last(layer), nn.Linear(HIDDEN_SIZE, 1, seed=0))


def compute_gradients(model, batch_indices):
    predictions, _, tape = model.forward(X[batch_indices])
    _, dy = nn.squared_error(predictions, y[batch_indices])
    return model.backward(tape, dy, input_gradient=False)


def train_model(model):
    rng = np.random.default_rng(0)
    optimizer = nn.Adam(model, lr=0.005)
    for _ in range(options.updates):
        grads = compute_gradients(model, rng.integers(training_count, size=BATCH_SIZE))
        nn.clip_grad_norm(grads, 1)
        optimizer.step(grads)


def plot_gradient_flow(initial_gradients, trained_gradients):
    figure, (before, after) = pyplot.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    after.set_prop_cycle(color=pyplot.color_sequences["tab10"][1:])
    plot.gradient_flow(initial_gradients, ax=before)
    plot.gradient_flow(trained_gradients, ax=after)
    before.set(title="Before training", ylim=(1e-20, 1e12))
    after.set(title="After training", ylim=(1e-20, 1e12))
    before.get_legend().remove()
    after.get_legend().remove()
    figure.legend(before.lines, initial_gradients, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(options.pictures / "ladder_gradients.png", bbox_inches="tight")


def build_linear_unit(w):
    unit = RNN(1, 1, bias=False, activations=["identity"], dtype="float64")
    unit.params.update({"weight_ih_l0": [[1.0]], "weight_hh_l0": [[w]]})
    return unit


def train_linear_unit(max_norm):
    """Returns the recurrent weight and the loss before each update."""
    unit = build_linear_unit(1.03)
    optimizer = nn.SGD(unit, lr=2e-5)
    weights = []
    losses = []
    for _ in range(50):
        h, _, tape = unit.forward(np.eye(101, 1), return_sequences=False)
        loss, dy = nn.squared_error(h, [1.0])
        weights.append(unit.params["weight_hh_l0"].item())
        losses.append(loss)
        gradient = {"weight_hh_l0": unit.backward(tape, dy).params["weight_hh_l0"]}
        if max_norm:
            nn.clip_grad_norm(gradient, max_norm)
        optimizer.step(gradient)
    return weights, losses


print("One unit, h' = w * h + x, with an input of 1 and then 1,000 steps of 0:")
for w in (1.01, 0.99):
    _, h = build_linear_unit(w)(np.eye(1001, 1))
    print(f"  w = {w}: h = {h.item():.5g}")

if options.file:
    try:
        X, y = read_sequences()
    except ValueError as error:
        parser.error(f"{options.file}: {error}")
else:
    X, y = make_adding_problem()
training_count = len(X) * 9 // 10
if options.file:
    X = standardize_array(X, training_count)
    y = standardize_array(y, training_count)

print("\nMean squared error on the test sequences, divided by the variance:")
first_batch = slice(BATCH_SIZE)
exploding_model = build_model(RNN, {}, recurrent_gain=3)
initial_gradients = {"tanh RNN, weights × 3": compute_gradients(exploding_model, first_batch)}
trained_gradients = {}
for name, (layer_type, settings) in VARIANTS.items():
    model = build_model(layer_type, settings)
    initial_gradients[name] = compute_gradients(model, first_batch)
    train_model(model)
    trained_gradients[name] = compute_gradients(model, first_batch)
    predictions, _ = model(X[training_count:])
    test_loss, _ = nn.squared_error(predictions, y[training_count:])
    print(f"  {name:22}{test_loss / y.var():.3f}")
plot_gradient_flow(initial_gradients, trained_gradients)

print(
    "\nOne unit is trained from w = 1.03 to retain its input for 100 steps, which requires w = 1:"
)
figure, (weight_axes, loss_axes) = pyplot.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
for name, max_norm in {"not clipped": None, "clipped": 50}.items():
    weights, losses = train_linear_unit(max_norm)
    print(f"  {name}: w = {weights[-1]:.3f}, loss = {losses[-1]:.3f}")
    weight_axes.plot(weights, ".-", label=name)
    loss_axes.semilogy(losses, ".-")
weight_axes.set(xlabel="update", ylabel="recurrent weight w")
loss_axes.set(xlabel="update", ylabel="loss")
weight_axes.legend()
figure.savefig(options.pictures / "ladder_clipping.png")
