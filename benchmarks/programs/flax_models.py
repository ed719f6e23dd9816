"""Flax models with Adam, under jit. The baseline uses Flax's fastest cells."""

from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import fastlstm
import fastlstm.jax
from benchmarks.programs.job import BASELINE, NETWORKS, PRECISIONS, Job, Network, create_runner
from benchmarks.timing import Runner


class Model(nn.Module):
    network: Network
    variant: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features = self._run_flax(x) if self.variant == BASELINE else self._run_fastlstm(x)
        return nn.Dense(1)(features)

    def _run_flax(self, x: jax.Array) -> jax.Array:
        cell_type = nn.OptimizedLSTMCell if self.network.cell == "LSTM" else nn.GRUCell
        last_outputs = []
        for reverse in [False, True] if self.network.bidirectional else [False]:
            y = nn.RNN(cell_type(self.network.hidden_size), reverse=reverse)(x)
            assert isinstance(y, jax.Array)
            last_outputs.append(y[:, -1])
        return jnp.concatenate(last_outputs, axis=1)

    def _run_fastlstm(self, x: jax.Array) -> jax.Array:
        layer = getattr(fastlstm, self.network.cell)(
            self.network.input_size,
            self.network.hidden_size,
            batch_first=True,
            bidirectional=self.network.bidirectional,
            precision=PRECISIONS[self.variant],
            seed=0,
        )
        params = self.param("recurrent", lambda _: jax.tree.map(jnp.asarray, dict(layer.params)))
        return fastlstm.jax.run(layer, params, x, return_sequences=False)[0]


def _create_runners(model: Model) -> tuple[Runner, Runner]:
    """Returns the inference and training runners.

    Their results are not verified, because the variants have different initial weights.
    """
    x, targets = map(jnp.asarray, model.network.make_batch())
    optimizer = optax.adam(1e-3)
    predict = jax.jit(model.apply)
    initial_variables = model.init(jax.random.key(0), x)
    training_state = (initial_variables, optimizer.init(initial_variables))

    def compute_loss(variables: optax.Params, x: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean((targets - predict(variables, x)) ** 2)

    @jax.jit
    def update_state(
        variables: optax.Params, optimizer_state: optax.OptState, x: jax.Array, targets: jax.Array
    ) -> tuple[optax.Params, optax.OptState]:
        gradients = jax.grad(compute_loss)(variables, x, targets)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(variables, updates), optimizer_state

    def run_inference() -> None:
        predict(initial_variables, x).block_until_ready()

    def run_training_step() -> None:
        nonlocal training_state
        training_state = jax.block_until_ready(update_state(*training_state, x, targets))

    return create_runner(run_inference), create_runner(run_training_step)


def generate_jobs() -> Iterator[Job]:
    for network in NETWORKS:
        inference_runners = {}
        training_runners = {}
        for variant in (BASELINE, *PRECISIONS):
            model = Model(network, variant)
            inference_runners[variant], training_runners[variant] = _create_runners(model)
        yield Job(network.name, "inference", inference_runners)
        yield Job(network.name, "training", training_runners)
