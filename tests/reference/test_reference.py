"""The reference implementation against finite differences, the textbook LSTM and PyTorch."""

import ast
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlstm import reference
from fastlstm.reference import lstm
from tests.support.assertions import assert_allclose, compute_rounding_bound
from tests.support.frameworks import import_or_skip
from tests.support.problems import (
    assert_matches_reference,
    create_random_layer,
    join_state,
    make_problem,
    split_state,
)
from tests.support.strategies import layers, problems


def test_textbook_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    shapes = {"x": (6, 3, 5), "h": (3, 4), "c": (3, 4), "w_ih": (16, 5), "w_hh": (16, 4), "b": 16}
    inputs = {name: rng.standard_normal(shape) / 2 for name, shape in shapes.items()}
    *outputs, cache = lstm.forward(**inputs)
    d_outputs = [rng.standard_normal(output.shape) for output in outputs]
    gradients = lstm.backward(*d_outputs, inputs["w_ih"], inputs["w_hh"], cache)

    def compute_loss(values):
        outputs = lstm.forward(**values)[:3]
        return sum(
            (output * d_output).sum() for output, d_output in zip(outputs, d_outputs, strict=True)
        )

    for (name, value), gradient in zip(inputs.items(), gradients, strict=True):
        perturbation = 1e-7 * rng.standard_normal(value.shape)
        loss_difference = compute_loss(inputs | {name: value + perturbation}) - compute_loss(
            inputs | {name: value - perturbation}
        )
        assert loss_difference / 2 == pytest.approx(
            (gradient * perturbation).sum(), rel=1e-6, abs=1e-13
        ), name


@pytest.mark.parametrize(("step_count", "batch_size"), [(1, 1), (6, 3)])
def test_default_lstm_matches_textbook_lstm(step_count, batch_size):
    problem = make_problem(
        create_random_layer("LSTM", 5, 7, dtype="float64"), step_count, batch_size
    )
    w_ih, w_hh, b_ih, b_hh = problem.layer.params.values()
    (h,), (c,) = problem.state
    (dh,), (dc,) = problem.dstate
    y, h, c, cache = lstm.forward(problem.x, h, c, w_ih, w_hh, b_ih + b_hh)
    dx, dh, dc, dw_ih, dw_hh, db = lstm.backward(problem.dy, dh, dc, w_ih, w_hh, cache)
    results = {"y": y, "h": h[None], "c": c[None], "dx": dx, "dh": dh[None], "dc": dc[None]}
    results |= zip(problem.layer.params, [dw_ih, dw_hh, db, db], strict=True)
    results["step_norms"] = problem.train_with_reference()["step_norms"]  # No textbook value
    assert_matches_reference(problem, results)


def list_imports(path):
    """Yields every dotted name that the file imports. Each may be a module."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_reference_does_not_import_extension():
    directory = Path(reference.__file__).parent
    root = directory.parents[1]
    pending = list(directory.glob("*.py"))
    visited = set()
    while pending:
        visited.add(path := pending.pop())
        for name in list_imports(path):
            assert name.split(".")[0] != "_fastlstm", f"{path} imports _fastlstm"
            stem = root.joinpath(*name.split("."))
            if name.split(".")[0] == "fastlstm":
                candidates = {stem.with_suffix(".py"), stem / "__init__.py"} - visited
                pending += filter(Path.is_file, candidates)
    assert root / "fastlstm" / "_core" / "config.py" in visited


@settings(max_examples=max(200, settings().max_examples))
@given(problems(layers(widths=(1, 2, 5)), batch_sizes=(None, 3), step_counts=(1, 4)))
def test_gradients_match_finite_differences(problem):
    layer = problem.layer
    rng = np.random.default_rng(0)
    names = ["dh", "dc"][: len(split_state(problem.state))]
    inputs = {
        "dx": problem.x,
        **dict(zip(names, split_state(problem.state), strict=True)),
        **layer.params,
    }
    gradients = problem.train_with_reference()

    def compute_loss(values):
        layer.load_state_dict({name: values[name] for name in layer.params})
        state = join_state([values[name] for name in names])
        y, final_state, _ = reference.forward(
            layer, values["dx"], state, seed=5, **problem.keywords
        )
        outputs = zip(
            [y, *split_state(final_state)], [problem.dy, *split_state(problem.dstate)], strict=True
        )
        return sum((output * weight).sum() for output, weight in outputs)

    for name, value in inputs.items():
        perturbation = 1e-7 * rng.standard_normal(value.shape)
        loss_difference = compute_loss(inputs | {name: value + perturbation}) - compute_loss(
            inputs | {name: value - perturbation}
        )
        expected = (gradients[name] * perturbation).sum()
        assert loss_difference / 2 == pytest.approx(expected, rel=1e-6, abs=1e-13), name


@given(
    cell=st.sampled_from(["LSTM", "GRU", "RNN"]),
    num_layers=st.integers(1, 3),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    uses_cell_option=st.booleans(),
    is_packed=st.booleans(),
)
def test_outputs_and_gradients_match_pytorch(
    cell, num_layers, options, uses_cell_option, is_packed
):
    torch = import_or_skip("torch")
    rnn = torch.nn.utils.rnn
    if uses_cell_option:
        options |= {"LSTM": {"proj_size": 4}, "GRU": {}, "RNN": {"nonlinearity": "relu"}}[cell]
    problem = make_problem(
        create_random_layer(cell, 5, 7, num_layers, dtype="float64", **options), 6, 4
    )
    module = getattr(torch.nn, cell)(5, 7, num_layers, dtype=torch.float64, **options)
    assert list(module.state_dict()) == list(problem.layer.params)
    module.load_state_dict({k: torch.tensor(v) for k, v in problem.layer.params.items()})

    x, *state = (
        torch.tensor(a, requires_grad=True) for a in [problem.x, *split_state(problem.state)]
    )
    if is_packed:
        problem.keywords["lengths"] = lengths = [3, 6, 1, 4]
        y, final_state = module(
            rnn.pack_padded_sequence(x, lengths, module.batch_first, False), join_state(state)
        )
        y = rnn.pad_packed_sequence(y, module.batch_first)[0]
    else:
        y, final_state = module(x, join_state(state))
    outputs = [y, *split_state(final_state)]
    torch.autograd.backward(
        outputs, list(map(torch.tensor, [problem.dy, *split_state(problem.dstate)]))
    )
    tensors = {
        **dict(zip("yhc", outputs, strict=False)),
        **dict(zip(["dx", "dh", "dc"], [tensor.grad for tensor in [x, *state]], strict=False)),
        **{name: parameter.grad for name, parameter in module.named_parameters()},
    }
    results = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    results["step_norms"] = problem.train_with_reference()["step_norms"]  # No PyTorch value
    assert_matches_reference(problem, results)


def test_layer_norm_matches_paper_equations_in_pytorch():
    torch = import_or_skip("torch")
    problem = make_problem(
        create_random_layer("LSTM", 5, 7, layer_norm=True, dtype="float64"), 4, 3
    )
    weights = {name[:-3]: torch.tensor(value) for name, value in problem.layer.params.items()}

    def apply_layer_norm(z, suffix):
        return torch.nn.functional.layer_norm(
            z, z.shape[1:], weights[f"gain_{suffix}"], weights[f"bias_{suffix}"]
        )

    h, c = (torch.tensor(part[0]) for part in problem.state)
    for x in torch.tensor(problem.x):
        preactivations = apply_layer_norm(x @ weights["weight_ih"].T, "ih") + apply_layer_norm(
            h @ weights["weight_hh"].T, "hh"
        )
        i, f, g, o = preactivations.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * apply_layer_norm(c, "c").tanh()
    bound = compute_rounding_bound(h.numpy(), 5 + 7, "float64")
    assert_allclose(problem.infer_with_reference()["h"][0], h, 0, bound)


def test_float32_dtype_is_preserved():
    layer = create_random_layer("LSTM", 3, 4, 2, zoneout=0.1, dropout=0.1, recurrent_dropout=0.1)
    y, (h, c), tape = reference.forward(layer, np.ones((5, 2, 3)), dtype=np.float32)
    grads = reference.backward(tape, y)
    assert {a.dtype.name for a in (y, h, c, grads.x, *grads.params.values())} == {"float32"}
