"""Accelerated layers apply the dropout masks that Keras draws."""

from itertools import product

import pytest
from keras import layers

from tests.keras.backends import backend_independent, require_backend, select_cases
from tests.keras.comparison import LAYER_CLASSES, assert_matches_keras, make_input
from tests.support.frameworks import import_or_skip

CELL_VARIANTS = [
    *((layer_class, {}) for layer_class in LAYER_CLASSES),
    (layers.GRU, {"reset_after": False}),
]
# (dropout, recurrent_dropout)
RATES = [(0.3, 0.3), (0, 0.5), (1.0, 0.3), (0.3, 1.0), (1.0, 1.0)]


@pytest.mark.parametrize(
    ("variant", "rates"),
    select_cases(product(CELL_VARIANTS, RATES), subset=zip(CELL_VARIANTS, RATES, strict=False)),
)
def test_dropout_masks_match_keras(engine_calls, variant, rates):
    layer_class, options = variant
    dropout, recurrent_dropout = rates

    def run_layer(convert):
        layer = convert(
            layer_class(19, **options, dropout=dropout, recurrent_dropout=recurrent_dropout, seed=1)
        )
        return [layer(make_input(), training=training) for training in (True, False, True)]

    assert_matches_keras(run_layer)
    assert len(engine_calls) == 3


@pytest.mark.parametrize("layer_class", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize(
    ("options", "cell_attributes"),
    [
        ({"dropout": 1.0}, {}),
        ({"dropout": 1.0, "use_cudnn": False}, {}),
        pytest.param(
            {"dropout": 0.3, "implementation": 1, "use_cudnn": False}, {}, marks=backend_independent
        ),
        ({}, {"recurrent_dropout": 0.5}),  # Keras's implementation 2 ignores it.
        pytest.param(
            {"recurrent_dropout": 0.5},
            {"recurrent_dropout": 0.1, "dropout": 0.2},
            marks=backend_independent,
        ),
    ],
)
def test_dropout_edge_cases_match_keras(layer_class, options, cell_attributes):
    def run_layer(convert):
        layer = convert(layer_class(6, **options, seed=1, bias_initializer="random_normal"))
        vars(layer.cell).update(cell_attributes)
        return layer(make_input(), training=True)

    assert_matches_keras(run_layer)


@require_backend("torch")
@pytest.mark.parametrize(("layer_class", "options"), CELL_VARIANTS)
def test_second_derivatives_with_dropout_match_keras(layer_class, options):
    torch = import_or_skip("torch")

    def differentiate_penalty(convert):
        layer = convert(layer_class(6, **options, dropout=0.3, recurrent_dropout=0.3, seed=1))
        x = torch.tensor(make_input(), requires_grad=True)
        (dx,) = torch.autograd.grad(layer(x, training=True).sum(), x, create_graph=True)
        weights = [weight.value for weight in layer.trainable_weights]
        return torch.autograd.grad(dx.square().sum(), weights)

    assert_matches_keras(differentiate_penalty)
