"""Optimizers and gradient clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

import _fastlstm
from fastlstm._core import runtime
from fastlstm._core.checks import array_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.gradients import Gradients
from fastlstm._core.module import Module, compare_names
from fastlstm._core.parameters import Parameters, copy_validated
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm.nn._reachability import keep_if_referenced

# One parameter's state by field: "steps" is an int, and the others are arrays.
type _ParameterState = dict[str, Any]

_MAX_STEPS = 2**63 - 1
# The unpickled optimizers that may hold the only reference to their model, keyed by id.
_unverified_optimizers: WeakValueDictionary[int, _Optimizer] = WeakValueDictionary()


def clip_grad_norm(grads: Gradients | Mapping[str, Array], max_norm: float) -> float:
    """Scales all gradients in place so that their global L2 norm is at most `max_norm`.

    Returns the norm before clipping. If it is not finite, the gradients are unchanged.
    """
    limit = scalar_checks.validate_positive("max_norm", max_norm)
    arrays = _get_named_gradients(grads)
    for name, array in arrays.items():
        if not (
            isinstance(array, np.ndarray) and array.dtype.char in "fd" and array.flags.writeable
        ):
            actual = f"a {type(array).__name__}"
            if isinstance(array, np.ndarray):
                access = "writable" if array.flags.writeable else "read-only"
                actual = f"a {access} array of {array.dtype}"
            raise TypeError(
                f"grads[{name!r}] is {actual}, expected a writable array of float32 or float64."
            )
    norm = _compute_global_norm(
        [array_checks.as_contiguous(array, array.dtype) for array in arrays.values()]
    )
    if norm == math.inf:  # The squares of a finite float32 gradient can overflow float32.
        norm = _compute_global_norm(
            [array_checks.as_contiguous(array, np.float64) for array in arrays.values()]
        )
    if limit < norm < math.inf:
        for array in arrays.values():
            array *= limit / norm
    return norm


def _compute_global_norm(arrays: list[Array]) -> float:
    return math.sqrt(
        sum(_fastlstm.compute_squared_norm(runtime.isa, array.ravel()) for array in arrays)
    )


def _get_named_gradients[Gradient](
    grads: Gradients | Mapping[str, Gradient],
) -> Mapping[str, Gradient | Array]:
    named_gradients = grads.params if isinstance(grads, Gradients) else grads
    if not isinstance(named_gradients, Mapping):
        raise TypeError(
            f"grads is a {type(grads).__name__}, expected Gradients or a mapping of arrays."
        )
    return named_gradients


def _extract_parameters(model: object) -> Parameters[object]:
    params = getattr(model, "params", model)
    if not isinstance(params, Parameters):
        raise TypeError(
            f"model is a {type(model).__name__}, expected a layer, a Sequential or its params."
        )
    return params


class _Optimizer(ABC):
    _hyperparameter_names: ClassVar[tuple[str, ...]]
    _state_fields: ClassVar[tuple[str, ...]]
    lr: float
    weight_decay: float

    def __init__(self, model: Module | Parameters[object], **hyperparameters: object) -> None:
        _extract_parameters(model)
        # Referencing the model instead of its params preserves the link when both are pickled.
        self._model: object = model  # None after it was unpickled without the model
        self._parameter_states: dict[str, _ParameterState] = {}
        vars(self).update(_validate_hyperparameters(hyperparameters))

    def step(self, grads: Gradients | Mapping[str, ArrayLike]) -> None:
        """Updates the parameters that `grads` names. The others are unchanged."""
        params = self._get_parameters()
        weights = params.snapshot.arrays
        lr = scalar_checks.validate_real("lr", self.lr, 0)
        gradients = {}
        for name, value in _get_named_gradients(grads).items():
            if name not in weights:
                raise ValueError(
                    f"grads has the key {name!r:.60}, expected one of {', '.join(weights)}."
                )
            array = array_checks.as_real_array(f"grads[{name!r}]", value)
            array_checks.check_shape(f"grads[{name!r}]", array, weights[name].shape, "")
            gradients[name] = array_checks.as_contiguous(array, weights[name].dtype)
        params.set_unchecked(
            {
                name: self._compute_new_value(name, weights[name], gradient, lr)
                for name, gradient in gradients.items()
            }
        )

    def state_dict(self) -> dict[str, Array]:
        """Copies of the hyperparameters and of each updated parameter's state, but no weights.

        The keys are such as "lr" and "0.weight.mean". All values are arrays, so `np.savez` and
        safetensors can store the dict.
        """
        state = {name: np.array(getattr(self, name), float) for name in self._hyperparameter_names}
        for name, fields in self._parameter_states.items():
            state |= {f"{name}.{field}": np.array(value) for field, value in fields.items()}
        return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Replaces the hyperparameters and all state atomically: an error changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}, expected a mapping.")
        parameters = self._get_parameters().snapshot.arrays
        fields = self._state_fields
        updated_names = [
            name for name in parameters if any(f"{name}.{field}" in state for field in fields)
        ]
        state_keys = [f"{name}.{field}" for name in updated_names for field in fields]
        compare_names([*self._hyperparameter_names, *state_keys], state, argument_name="state")
        hyperparameters = _validate_hyperparameters(
            {
                name: array_checks.as_real_array(name, state[name]).tolist()
                for name in self._hyperparameter_names
            }
        )
        self._parameter_states = {
            name: {field: _read_field(state, name, field, parameters[name]) for field in fields}
            for name in updated_names
        }
        vars(self).update(hyperparameters)

    def _get_parameters(self) -> Parameters[object]:
        if id(self) in _unverified_optimizers:
            # All optimizers of this model release it together, or one would keep it alive.
            group = [
                optimizer
                for optimizer in _unverified_optimizers.values()
                if optimizer._model is self._model
            ]
            holder = [self._model]
            for optimizer in group:
                del _unverified_optimizers[id(optimizer)]
                optimizer._model = None
            model = keep_if_referenced(holder)
            for optimizer in group:
                optimizer._model = model
        if self._model is None:
            raise ValueError(
                "This optimizer was pickled or copied without its model, so it cannot update "
                f"that model. Create {type(self).__name__}(model) and call its "
                "load_state_dict(optimizer.state_dict()), or pickle the model and an optimizer "
                "that was created with it (not with its params) in one call."
            )
        return _extract_parameters(self._model)

    @abstractmethod
    def _compute_new_value(self, name: str, parameter: Array, gradient: Array, lr: float) -> Array:
        """Returns the updated parameter as a new array."""

    def __getstate__(self) -> PickledState:
        attributes = dict(vars(self))
        model = attributes.pop("_model")
        parameter_states = attributes.pop("_parameter_states")
        return {"model": model, "averages": parameter_states, "attributes": attributes}

    def __setstate__(self, state: PickledState) -> None:
        from fastlstm._migration.states import upgrade_optimizer_state

        state = upgrade_optimizer_state(state)
        vars(self).update(
            state["attributes"], _model=state["model"], _parameter_states=state["averages"]
        )
        # Only after unpickling has ended is it known whether the caller received the model too.
        _unverified_optimizers[id(self)] = self


def _validate_hyperparameters(values: Mapping[str, object]) -> dict[str, object]:
    validators: dict[str, Callable[[str, object], object]] = {
        "lr": partial(scalar_checks.validate_real, low=0),
        "weight_decay": partial(scalar_checks.validate_real, low=0),
        "momentum": partial(scalar_checks.validate_real, low=0, high=1),
        "betas": _validate_betas,
        "eps": scalar_checks.validate_positive,
    }
    return {name: validators[name](name, value) for name, value in values.items()}


def _validate_betas(name: str, value: object) -> tuple[float, ...]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(f"{name} is {value!r:.60}, expected a pair of numbers.")
    betas = tuple(scalar_checks.validate_real(f"each of {name}", beta, 0, 1) for beta in value)
    if 1 in betas:
        raise ValueError(f"{name} is {value!r:.60}, expected numbers below 1.")
    return betas


def _read_field(
    state: Mapping[str, ArrayLike], name: str, field: str, parameter: Array
) -> int | Array:
    key = f"{name}.{field}"
    value = array_checks.as_real_array(key, state[key])
    if field == "steps":
        return scalar_checks.validate_integer(key, value.tolist(), 0, _MAX_STEPS)
    if value.shape == (parameter.size,):  # An Adam from an older pickle has flat moments.
        value = value.reshape(parameter.shape)
    return copy_validated(key, value, parameter.shape, parameter.dtype)


class SGD(_Optimizer):
    """v = momentum * v + gradient + weight_decay * w, then w -= lr * v, as in PyTorch.

    `model` is a layer, a Sequential or its `params`. `lr` can be assigned between steps.
    """

    _hyperparameter_names = ("lr", "momentum", "weight_decay")
    _state_fields = ("velocity",)
    momentum: float

    def __init__(
        self,
        model: Module | Parameters[object],
        lr: float = 0.01,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(model, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _compute_new_value(self, name: str, parameter: Array, gradient: Array, lr: float) -> Array:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        if self.momentum:
            state = self._parameter_states.get(name)
            velocity = state["velocity"] if state else 0
            gradient = gradient + self.momentum * velocity
            self._parameter_states[name] = {"velocity": gradient}
        return parameter - lr * gradient


class Adam(_Optimizer):
    """Adam. `weight_decay` is decoupled from the gradient, as in PyTorch's AdamW.

    `model` is a layer, a Sequential or its `params`. `lr` can be assigned between steps.
    """

    _hyperparameter_names = ("lr", "betas", "eps", "weight_decay")
    _state_fields = ("steps", "mean", "square")
    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        model: Module | Parameters[object],
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(model, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _compute_new_value(self, name: str, parameter: Array, gradient: Array, lr: float) -> Array:
        if name not in self._parameter_states:
            self._parameter_states[name] = {
                "steps": 0,
                "mean": np.zeros_like(parameter),
                "square": np.zeros_like(parameter),
            }
        moments = self._parameter_states[name]
        moments["steps"] += 1
        step_count = moments["steps"]
        beta1, beta2 = self.betas
        # The two bias corrections are folded into `step_size` and `epsilon`.
        square_correction = math.sqrt(1 - beta2**step_count)
        step_size = lr * square_correction / (1 - beta1**step_count)
        epsilon = self.eps * square_correction
        decay = 1 - lr * self.weight_decay
        updated_arrays = _fastlstm.adam(
            runtime.isa,
            parameter.ravel(),
            gradient.ravel(),
            moments["mean"].ravel(),
            moments["square"].ravel(),
            beta1,
            beta2,
            step_size,
            epsilon,
            decay,
        )
        return updated_arrays.reshape(parameter.shape)
