"""Validates the cell options that a module of `fastlstm.torch` records in its state dict."""

from collections.abc import Mapping

from fastlstm._core.config import OPTIONS, Config

# Keys in the module's entry of a state dict's `_metadata`
OPTIONS_KEY = "fastlstm_options"
BATCH_FIRST_KEY = "fastlstm_batch_first"


def check_recorded_options(config: Config, metadata: Mapping[str, Mapping[str, object]]) -> None:
    """Raises ValueError if a recorded option that affects inference differs from `config`.

    An option that is not recorded may have any value, since torch.nn's modules record none.
    """
    arguments = config.get_arguments()
    for name, recorded in metadata.get(OPTIONS_KEY, {}).items():
        if name in OPTIONS and OPTIONS[name].is_training_only:
            continue
        if arguments.get(name) != recorded:
            actual = getattr(config, name, None)
            if name == "activations":
                actual = config.serialize_activations()
            raise ValueError(
                f"state_dict comes from a module with {name}={recorded!r}, but this one has "
                f"{name}={actual!r}. Set that option, or load dict(state_dict) to ignore it."
            )
