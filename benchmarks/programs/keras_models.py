"""Keras models with Adam, on the backend that KERAS_BACKEND selects."""

from collections.abc import Iterator
from functools import partial

import fastlstm.keras
from benchmarks.programs.job import BASELINE, NETWORKS, PRECISIONS, Job, Network, create_runner
from fastlstm._core.extras import require_extra

with require_extra("keras"):
    import keras


def _build_model(network: Network) -> keras.Model:
    keras.utils.set_random_seed(0)
    layer = getattr(keras.layers, network.cell)(network.hidden_size)
    if network.bidirectional:
        layer = keras.layers.Bidirectional(layer)
    inputs = keras.Input((network.step_count, network.input_size))
    model = keras.Sequential([inputs, layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def generate_jobs() -> Iterator[Job]:
    for network in NETWORKS:
        models = {BASELINE: _build_model(network)}
        for variant, precision in PRECISIONS.items():
            models[variant] = fastlstm.keras.accelerate(_build_model(network), precision)
        x, targets = network.make_batch()
        inference_runners = {}
        training_runners = {}
        for variant, model in models.items():
            inference_runners[variant] = create_runner(partial(model.predict_on_batch, x))
            training_runners[variant] = create_runner(partial(model.train_on_batch, x, targets))
        yield Job(network.name, "inference", inference_runners)
        yield Job(network.name, "training", training_runners)
