"""Random layers with inputs, and their comparison with the reference implementation."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import fastlstm
from fastlstm import reference
from tests.support.assertions import compute_max_abs, compute_max_errors, compute_rounding_bound


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def create_random_layer(cell, *sizes, seed=0, **options):
    """Randomizes all parameters: constant initial biases, gains and peepholes would mask bugs."""
    layer = getattr(fastlstm, cell)(*sizes, seed=seed, **options)
    rng = np.random.default_rng(seed)
    for name, weight in layer.params.items():
        scale = 0.3 / np.sqrt(weight.shape[1] if weight.ndim == 2 else 1)
        layer.params[name] = 0.8 * weight + scale * rng.standard_normal(weight.shape)
    return layer


def split_state(state):
    return list(state) if isinstance(state, tuple) else [state]


def join_state(arrays):
    return tuple(arrays) if len(arrays) == 2 else arrays[0]


@dataclass
class Problem:
    layer: fastlstm.Recurrent
    x: np.ndarray
    state: np.ndarray | tuple[np.ndarray, np.ndarray] | None
    keywords: dict[str, object]
    dy: np.ndarray
    dstate: np.ndarray | tuple[np.ndarray, np.ndarray] | None

    def infer(self, call=None):
        y, state = (call or self.layer)(self.x, self.state, **self.keywords)
        return {"y": y, **dict(zip("hc", split_state(state), strict=False))}

    def train(self, forward=None, backward=None):
        y, state, tape = (forward or self.layer.forward)(
            self.x, self.state, seed=5, **self.keywords
        )
        grads = (backward or self.layer.backward)(tape, self.dy, self.dstate)
        return {
            "y": y,
            **dict(zip("hc", split_state(state), strict=False)),
            "dx": grads.x,
            **dict(zip(["dh", "dc"], split_state(grads.state), strict=False)),
            "step_norms": grads.step_norms,
            **grads.params,
        }

    def infer_with_reference(self, dtype="float64"):
        return self.infer(partial(reference.run, self.layer, dtype=dtype))

    def train_with_reference(self, dtype="float64"):
        return self.train(partial(reference.forward, self.layer, dtype=dtype), reference.backward)

    def perturb(self, seed):
        """Returns a copy whose inputs and weights have relative errors of up to one epsilon."""
        rng = np.random.default_rng(seed)
        eps = np.finfo(self.layer.dtype).eps

        def perturb_value(value):
            if isinstance(value, tuple):
                return tuple(map(perturb_value, value))
            return None if value is None else value * (1 + eps * rng.integers(-1, 2, value.shape))

        layer = copy.deepcopy(self.layer)
        layer.load_state_dict(
            {name: perturb_value(weight) for name, weight in layer.params.items()}
        )
        arrays = {
            name: perturb_value(getattr(self, name)) for name in ("x", "state", "dy", "dstate")
        }
        return replace(self, layer=layer, **arrays)


def make_problem(layer, step_count, batch_size, extras=(), seed=0):
    """Draws the inputs and output gradients for `layer`.

    `batch_size=None` gives an unbatched sequence. `extras` is a subset of "lengths", "mask",
    "reset" and "last", which means return_sequences=False.
    """
    rng = np.random.default_rng(seed)
    config = layer.config

    def draw_normal(*shape):
        return rng.standard_normal(shape).astype(layer.dtype)

    def draw_state():
        leading_shape = (config.num_layers * config.directions, *batch_shape)
        return join_state(
            [draw_normal(*leading_shape, width) / 2 for width in config.state_widths.values()]
        )

    batch_shape = () if batch_size is None else (batch_size,)
    leading_shape = (*batch_shape, step_count) if config.batch_first else (step_count, *batch_shape)
    choices = {
        "lengths": rng.integers(0, step_count + 1, batch_shape or 1),
        "mask": rng.random(leading_shape) < 0.7,
        "reset": rng.random(leading_shape) < 0.25,
    }
    keywords = {name: value for name, value in choices.items() if name in extras}
    keywords["return_sequences"] = "last" not in extras
    dy = draw_normal(
        *(batch_shape if "last" in extras else leading_shape),
        config.directions * config.output_size,
    )
    return Problem(
        layer,
        draw_normal(*leading_shape, config.input_size),
        draw_state(),
        keywords,
        dy,
        draw_state(),
    )


def assert_matches_reference(problem, results):
    """Asserts that the results of `infer` or `train` match the reference up to rounding error."""
    layer = problem.layer
    config = problem.layer.config
    run_reference = (
        Problem.train_with_reference if "dx" in results else Problem.infer_with_reference
    )
    expected = run_reference(problem)
    errors = compute_max_errors(results, expected)
    width = config.input_size + config.hidden_size
    step_count = problem.x.size // config.input_size
    bounds = {
        name: compute_rounding_bound(
            array, width + step_count * (name in layer.params), layer.dtype
        )
        for name, array in expected.items()
    }
    if "dx" in results and config.hidden_size <= 3:
        # All units may saturate, and a derivative such as 1 - y**2 has absolute error eps.
        output_gradients = [a for a in [problem.dy, *split_state(problem.dstate)] if a is not None]
        min_bound = 8 * np.finfo(layer.dtype).eps * max(map(compute_max_abs, output_gradients))
        bounds |= {name: max(bounds[name], min_bound) for name in bounds.keys() - set("yhc")}
    # Cancellation and feedback can amplify errors 100 times, and a perturbation just as much.
    # The largest measured error is 4 times the sensitivity. One seed can underestimate that.
    for seed in range(8):
        if all(errors[name] <= bounds[name] for name in errors):
            break
        sensitivities = compute_max_errors(
            run_reference(problem.perturb(seed), layer.dtype), expected
        )
        bounds = {name: max(bound, 16 * sensitivities[name]) for name, bound in bounds.items()}
    for name, error in errors.items():
        bound = bounds[name]
        assert error <= bound < np.inf, f"{name} has error {error}, expected at most {bound}"
