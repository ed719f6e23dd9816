"""The base class of the stateless layers."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import check_tape
from fastlstm._core.config import Shape
from fastlstm._core.gradients import Gradients
from fastlstm._core.json_type import JsonObject
from fastlstm._core.module import Module, validate_tensors
from fastlstm._core.parameters import Parameters

# Maps (dy, input_gradient) to dx and the gradients of the parameters.
type BackwardFn = Callable[[Array, bool], tuple[Array | None, dict[str, Array]]]

_NO_STEP_NORMS = np.empty((0, 0))


class Argument[Value]:
    """A descriptor that exposes a Layer's constructor argument as a read-only attribute."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer, owner: type | None = None) -> Value:
        if layer is None:  # Read from the class, as `help` does
            return self
        value: Value = layer._arguments[self._name]
        return value

    def __set__(self, layer: Layer, value: object) -> NoReturn:
        raise AttributeError(
            f"{self._name} is read-only. Create a new {type(layer).__name__} to change it."
        )


class LayerTape(NamedTuple):
    owner: Layer
    output_shape: tuple[int, ...]
    backward: BackwardFn


class Layer(Module):
    """The base class of the layers that process each step independently: `y = layer(x)`."""

    _arguments: JsonObject
    _derived_attributes: ClassVar[tuple[str, ...]] = ("_params", "_arguments")

    @abstractmethod
    def _configure(self, *arguments: Any, **keywords: Any) -> dict[str, Shape]:
        """Validates the arguments, stores them in `_arguments`, and returns parameter shapes."""

    @abstractmethod
    def __call__(self, x: ArrayLike) -> Array:
        """Inference."""

    @abstractmethod
    def _forward(self, x: ArrayLike, seed: int | None) -> tuple[Array, BackwardFn]: ...

    def forward(self, x: ArrayLike, *, seed: int | None = None) -> tuple[Array, LayerTape]:
        """Training: returns y and a tape for `backward`. `seed` fixes any random mask."""
        y, backward = self._forward(x, scalar_checks.validate_seed(seed))
        return y, LayerTape(self, y.shape, backward)

    def backward(self, tape: LayerTape, dy: ArrayLike, *, input_gradient: bool = True) -> Gradients:
        """Returns the gradients of x and of the weights that `tape` recorded."""
        check_tape(self, tape, LayerTape)
        array = array_checks.as_real_array("dy", dy)
        array_checks.check_shape("dy", array, tape.output_shape, "", "It must have the shape of y.")
        dx, d_params = tape.backward(
            array, scalar_checks.validate_bool("input_gradient", input_gradient)
        )
        return Gradients(dx if input_gradient else None, None, d_params, _NO_STEP_NORMS)

    def steps_kept(self, x: ArrayLike) -> Array | None:
        """Returns the mask that a Sequential passes to its later recurrent layers, or None."""
        return None

    @staticmethod
    def _bind_weights(arrays: dict[str, Array]) -> object:
        """Returns the native object that computes with `arrays`, if the layer has one."""
        return None

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        return dict(self._arguments), self._params.snapshot.arrays

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        shapes = self._configure(**arguments)
        weights = validate_tensors(tensors, shapes, self._arguments.get("dtype", "float32"))
        self._params = Parameters(weights, self._bind_weights)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{type(self).__name__}({options})"
