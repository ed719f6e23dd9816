"""Layers and problems that are large enough to be quantized in int16 and int8."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import fastlstm
from fastlstm._core import runtime
from tests.core.real_models import load_real_model
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers, problems

CELLS = pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
PRECISIONS = pytest.mark.parametrize("precision", ["int16", "int8"])
ISAS = fastlstm.info()["available_isas"]
# At this width and token count, every GEMM of every cell is quantized, including that of dW.
WIDTH = 96
STEP_COUNT = 16
BATCH_SIZE = 8


def copy_with_precision(layer, precision):
    """Returns a copy with the given precision, on the current ISA."""
    clone = type(layer)(**layer.config.get_arguments() | {"precision": precision})
    clone.load_state_dict(layer.params)
    return clone


def convert_to_float32(problem):
    return replace(problem, layer=copy_with_precision(problem.layer, None))


def iterate_isas(problem, isas=ISAS):
    """Yields (isa, problem). Unlike with the fixture `isa`, all ISAs share one reference run."""
    for isa in isas:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime, "isa", isa)
            yield isa, replace(problem, layer=copy.deepcopy(problem.layer))


@cache
def get_default_layer(cell, precision):
    return create_random_layer(cell, WIDTH, WIDTH, precision=precision)


def make_default_problem(cell, precision, step_count=STEP_COUNT, extras=()):
    layer = copy.deepcopy(get_default_layer(cell, precision))
    return make_problem(layer, step_count, BATCH_SIZE, extras)


def make_real_problem(data_directory, model, precision):
    real_model = load_real_model(data_directory, model)
    x = real_model.x[:150, :2]
    problem = make_problem(copy_with_precision(real_model.layer, precision), *x.shape[:2])
    return replace(problem, x=x, state=None, dstate=None)


def quantized_problems(precision):
    """Returns a strategy for problems with any options whose GEMMs are quantized."""
    return problems(
        layers(widths=(96, 115), dtype="float32", precision=precision, smooth=True),
        batch_sizes=(9, 21),
        step_counts=(4, 7),
    )


@cache
def get_linear_template(width, precision):
    return fastlstm.RNN(width, width, bias=False, activations=["identity"], precision=precision)


def create_linear_layer(matrix, precision):
    """Returns a layer whose first step computes x @ matrix.T."""
    layer = copy.deepcopy(get_linear_template(len(matrix), precision))
    layer.load_state_dict({"weight_ih_l0": matrix, "weight_hh_l0": np.zeros_like(matrix)})
    return layer
