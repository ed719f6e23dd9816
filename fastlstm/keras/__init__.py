"""Keras 3's recurrent layers on fastlstm's engine. docs/keras.md is the manual.

model = fastlstm.keras.accelerate(model)
"""

from fastlstm._core.extras import require_extra
from fastlstm._core.saving.public_names import set_public_module as _set_public_module

with require_extra("keras"):
    from fastlstm.keras._convert import accelerate, restore

__all__ = ["accelerate", "restore"]

_set_public_module(__name__)
