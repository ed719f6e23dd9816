"""The options that Keras's recurrent layers have in addition to those of Config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KerasOptions:
    """KerasRecurrent documents the fields, and exposes an instance as `habits`."""

    return_sequences: bool
    go_backwards: bool
    merge_mode: str | None
    zero_output_for_mask: bool
    ignores_mask: bool
    dropout: float
