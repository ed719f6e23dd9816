"""Upgrades the attributes of a fastlstm.torch module from a pickle of format version 1."""

from collections.abc import Iterable

from fastlstm._core.config import Config
from fastlstm._core.saving.pickled_state import PickledState


def upgrade_attributes(
    attributes: PickledState, torch_fields: Iterable[str], reserved_names: Iterable[str]
) -> Config:
    """Updates the module's `attributes` in place, and returns its Config.

    In version 1, only `_fastlstm_plans` and the named weights affected a call. So the Config in
    `_fastlstm_plans` overrides the attributes.
    """
    del attributes["_fastlstm_names"]
    config: Config = attributes.pop("_fastlstm_plans")[0].config
    for name in reserved_names:
        if attributes.get(name) == getattr(config, name):
            attributes.pop(name, None)
    attributes.update({name: getattr(config, name) for name in torch_fields})
    return config
