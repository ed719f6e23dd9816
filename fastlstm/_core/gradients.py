"""The return type of `backward`."""

from dataclasses import dataclass
from typing import Any

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State


@dataclass(frozen=True, eq=False)
class Gradients[StateType = State | list[State] | None]:
    """The gradients of the loss, each with the shape of its variable.

    Attributes:
        x: The gradient of the input. It is None after `input_gradient=False`.
        state: The gradient of the initial state: (dh, dc) for an LSTM, dh for a GRU or an RNN, a
            list for a Sequential, and None for a stateless layer.
        params: The gradient of each parameter, by name.
        step_norms: (layers * directions, steps): the L2 norm of the gradient of h at each step,
            over the batch and the units. It shows vanishing and exploding gradients.
    """

    # As in typeshed, `| Any` stands for a None that occurs only on request, so that a type checker
    # does not require a test for it.
    x: Array | Any
    state: StateType
    params: dict[str, Array]
    step_norms: Array
