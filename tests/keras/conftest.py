"""These tests run on the back end that KERAS_BACKEND names. CI runs them on all three."""

import os

import pytest


@pytest.fixture(autouse=True, scope="package")
def _disable_xla_optimizations():
    """On JAX, compiling the small test models takes much longer than running them."""
    if os.environ["KERAS_BACKEND"] != "jax":
        yield
        return
    import jax

    previous_value = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous_value)


@pytest.fixture
def engine_calls(monkeypatch):
    """The Config of each call that reaches the engine, in eager execution or in tracing."""
    from fastlstm.keras import _backends

    backend = _backends.get_backend()
    run_layer = backend.run_layer
    configs = []

    def record_and_run(call):
        configs.append(call.config)
        return run_layer(call)

    monkeypatch.setattr(backend, "run_layer", record_and_run)
    return configs
