"""The names and constants of the activation functions, as ONNX defines them."""

from collections.abc import Sequence
from typing import NamedTuple

from fastlstm._core.checks import scalar_checks

# The default alpha and beta of each activation, if it takes them.
DEFAULT_CONSTANTS: dict[str, tuple[float, ...]] = {
    "identity": (),
    "sigmoid": (),
    "tanh": (),
    "relu": (),
    "affine": (1.0, 0.0),
    "leaky_relu": (0.01,),
    "thresholded_relu": (1.0,),
    "scaled_tanh": (1.0, 1.0),
    "hard_sigmoid": (0.2, 0.5),
    "elu": (1.0,),
    "softsign": (),
    "softplus": (),
}
_NAMES_BY_NORMALIZED_NAME = {name.replace("_", ""): name for name in DEFAULT_CONSTANTS}

# A name, or a sequence of the name and its constants.
type ActivationLike = str | Sequence[str | float]


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def to_argument(self) -> ActivationLike:
        """Returns the constructor argument that `parse_activation` converts to this activation."""
        constants = [self.alpha, self.beta][: len(DEFAULT_CONSTANTS[self.name])]
        return (self.name, *constants) if constants else self.name

    def __reduce__(self) -> tuple[type, tuple[ActivationLike]]:
        """This class is private, so a pickle stores the constructor argument instead."""
        argument = self.to_argument()
        return type(argument), (argument,)

    def __copy__(self) -> Activation:
        return self

    def __deepcopy__(self, memo: object) -> Activation:
        return self


def parse_activation(value: object) -> Activation:
    """Accepts "tanh", ("leaky_relu", alpha) or ("affine", alpha, beta), and ONNX's spellings."""
    items = (value,) if isinstance(value, str) else value
    if not (isinstance(items, tuple | list) and items and isinstance(items[0], str)):
        raise TypeError(f"activations holds {value!r:.60}, expected a name or (name, alpha, beta).")
    name = _NAMES_BY_NORMALIZED_NAME.get(items[0].lower().replace("_", ""))
    if name is None:
        raise ValueError(
            f"activations holds {items[0]!r:.60}, expected one of {', '.join(DEFAULT_CONSTANTS)}."
        )
    defaults = DEFAULT_CONSTANTS[name]
    arguments = items[1 : 1 + len(defaults)] if isinstance(value, Activation) else items[1:]
    if len(arguments) > len(defaults):
        raise ValueError(
            f"activations holds {value!r:.60}, expected at most {len(defaults)} constants for "
            f"{name}."
        )
    constants = [
        scalar_checks.validate_real(f"a constant of {name} in activations", argument)
        for argument in arguments
    ]
    return Activation(name, *constants, *defaults[len(arguments) :])
