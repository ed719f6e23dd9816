"""The base class of the attributes that replace a layer's methods."""

from typing import TYPE_CHECKING

import keras

if not TYPE_CHECKING and keras.backend.backend() == "jax" and keras.config.is_nnx_enabled():
    from flax import nnx

    class Hook(nnx.Module, pytree=False):
        """NNX transformations run a copy of the model, whose variables hold the traced values.

        As a node of the model's graph, a hook is copied too, and then refers to the copied layer.
        """

else:

    class Hook:
        """Only NNX copies a layer together with its attributes."""
