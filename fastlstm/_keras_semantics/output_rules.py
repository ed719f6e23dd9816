"""Selects a Keras layer's output at masked steps.

The engine's y is in input order and zero at masked steps. Keras's y is in processing order, which
`go_backwards` reverses, and follows a MaskedOutput rule. The last output is the final step of that
y. `array_outputs` applies the rules to NumPy arrays, and `tensor_outputs` to Keras tensors.
"""

from enum import Enum, auto


class MaskedOutput(Enum):
    ZERO = auto()
    REPEAT = auto()  # The output of the latest active step


def select_masked_output(
    zero_output_for_mask: bool, return_sequences: bool, is_bidirectional: bool = False
) -> MaskedOutput:
    """Bidirectional clears `zero_output_for_mask` unless `return_sequences` is true."""
    if zero_output_for_mask and (return_sequences or not is_bidirectional):
        return MaskedOutput.ZERO
    return MaskedOutput.REPEAT


def repeats_initial_state(backend_name: str) -> bool:
    """Whether REPEAT outputs the initial h before the first active step, instead of zeros."""
    return backend_name == "jax"
