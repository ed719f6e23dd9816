"""Transforms that make a problem hard to quantize: outliers, offsets and extreme scales."""

from functools import partial

import numpy as np

from tests.core.fixed_point_problems import WIDTH

IS_FIRST_FEATURE = np.arange(WIDTH) == 0
SIX_DECADES = np.geomspace(1e-3, 1e3, WIDTH)


def scale_features(problem, scales):
    problem.x *= scales


def scale_features_and_weights(problem, scales):
    problem.x *= scales
    problem.layer.params["weight_ih_l0"] = problem.layer.params["weight_ih_l0"] / scales


def shift_features(problem, offsets):
    problem.x += offsets


def shift_features_and_bias(problem, offsets):
    params = problem.layer.params
    problem.x += offsets
    for suffix in ("l0", "l0_reverse")[: problem.layer.config.directions]:
        bias = params[f"bias_ih_{suffix}"]
        weight = params[f"weight_ih_{suffix}"]
        params[f"bias_ih_{suffix}"] = bias - weight @ offsets


def use_one_hot_input(problem):
    problem.x = np.float32(problem.x == problem.x.max(-1, keepdims=True))


def use_sparse_input(problem):
    problem.x *= problem.x > 1.6


def use_heavy_tailed_input(problem):
    problem.x /= np.roll(problem.x, 1)


def use_sparse_weights(problem, first_feature_scale):
    weight = problem.layer.params["weight_ih_l0"]
    is_kept = np.random.default_rng(0).random(weight.shape) < 0.1
    problem.layer.params["weight_ih_l0"] = weight * is_kept
    problem.x[..., 0] *= first_feature_scale


def use_one_huge_weight(problem):
    weight = problem.layer.params["weight_ih_l0"].copy()
    weight[0, 5] = 1000
    problem.layer.params["weight_ih_l0"] = weight


def saturate_gates(problem):
    problem.layer.params["bias_ih_l0"] = problem.layer.params["bias_ih_l0"] + 6


def close_gates(problem):
    problem.layer.params["bias_ih_l0"] = problem.layer.params["bias_ih_l0"] - 12


def use_tiny_activations(problem):
    for name in ("bias_ih_l0", "bias_hh_l0"):
        problem.layer.params[name] = np.zeros_like(problem.layer.params[name])
    problem.x *= 1e-8
    problem.state = None


def zero_some_rows_and_columns(problem):
    for name in ("weight_ih_l0", "weight_hh_l0"):
        weight = problem.layer.params[name].copy()
        weight[::5] = weight[:, ::7] = 0
        problem.layer.params[name] = weight
    problem.x[..., 0] = 1e12  # The weights of feature 0 are zero.
    problem.x[..., 1::4] = problem.x[:, 2] = problem.dy[:, 3] = problem.dy[..., ::3] = 0


def zero_all_weights(problem):
    for name in ("weight_ih_l0", "weight_hh_l0"):
        problem.layer.params[name] = np.zeros_like(problem.layer.params[name])


def scale_gradients(problem, scales):
    problem.dy *= scales
    problem.dstate = None


TRANSFORMS = {
    "identity": lambda problem: None,
    "six decades": partial(scale_features, scales=SIX_DECADES),
    "six decades below 1": partial(scale_features, scales=SIX_DECADES / 1e3),
    "six decades, matched": partial(scale_features_and_weights, scales=SIX_DECADES),
    "thirty decades, matched": partial(scale_features_and_weights, scales=SIX_DECADES**5),
    "one large feature": partial(scale_features, scales=np.where(IS_FIRST_FEATURE, 30, 1)),
    "one huge feature": partial(scale_features, scales=np.where(IS_FIRST_FEATURE, 1000, 1)),
    "one offset": partial(shift_features, offsets=np.where(IS_FIRST_FEATURE, 100, 0)),
    "one large offset": partial(shift_features, offsets=np.where(IS_FIRST_FEATURE, 1000, 0)),
    "one huge weight": use_one_huge_weight,
    "one offset, matched": partial(
        shift_features_and_bias, offsets=np.where(IS_FIRST_FEATURE, 1000, 0)
    ),
    "all offset, matched": partial(shift_features_and_bias, offsets=np.full(WIDTH, 100)),
    "one-hot input": use_one_hot_input,
    "sparse input": use_sparse_input,
    "heavy-tailed input": use_heavy_tailed_input,
    "sparse weights": partial(use_sparse_weights, first_feature_scale=1),
    "sparse weights, a large feature": partial(use_sparse_weights, first_feature_scale=100),
    "sparse weights, a huge feature": partial(use_sparse_weights, first_feature_scale=1e4),
    "saturated gates": saturate_gates,
    "closed gates": close_gates,
    "tiny activations": use_tiny_activations,
    "zero rows and columns": zero_some_rows_and_columns,
    "gradients near 1e-30": partial(scale_gradients, scales=1e-30),
    "gradients near 1e-20": partial(scale_gradients, scales=1e-20),
    "gradients near 1e20": partial(scale_gradients, scales=1e20),
    "gradients of six decades": partial(scale_gradients, scales=SIX_DECADES),
}
