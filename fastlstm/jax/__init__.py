"""Runs a layer as a JAX function. See docs/jax.md.

y, state = fastlstm.jax.run(layer, params, x)
"""

from fastlstm._core.extras import require_extra
from fastlstm._core.saving.public_names import set_public_module as _set_public_module

with require_extra("jax"):
    from fastlstm.jax._run import run

__all__ = ["run"]

_set_public_module(__name__)
