"""Trains a Flax model on the adding problem: sum the two marked numbers of a sequence."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fastlstm
import fastlstm.jax

STEP_COUNT = 30
BATCH_SIZE = 64


class Adder(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        layer = fastlstm.LSTM(2, 48, batch_first=True, seed=0)
        self.config = layer.config
        self.lstm = nnx.Param({name: jnp.asarray(weight) for name, weight in layer.params.items()})
        self.head = nnx.Linear(48, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        last_output, _ = fastlstm.jax.run(self.config, self.lstm, x, return_sequences=False)
        return self.head(last_output)[:, 0]


def sample_batch(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, sort_keys = jax.random.uniform(key, (2, BATCH_SIZE, STEP_COUNT))
    markers = sort_keys.argsort(axis=1) < 2
    return jnp.stack([values, markers], axis=-1), (values * markers).sum(axis=1)


@nnx.jit
def train_step(model: Adder, optimizer: nnx.Optimizer, key: jax.Array) -> jax.Array:
    x, targets = sample_batch(key)
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - targets) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    model = Adder(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for step in range(1, 601):
        loss = train_step(model, optimizer, jax.random.key(step))
        if step % 100 == 0:
            print(f"step {step}: mean squared error {loss:.4f}")


if __name__ == "__main__":
    main()
