"""The protocols of a Sequential's recurrent members. User-defined classes may implement them."""

from abc import ABC, abstractmethod
from typing import Literal, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State, StateLike
from fastlstm._core.config import Config
from fastlstm._core.gradients import Gradients
from fastlstm.nn._feedforward import Layer

type Member = Layer | RecurrentMember


class RecurrentMember(Protocol):
    """It also needs `batch_first` or `config.batch_first`.

    Two attributes are optional. If `ignores_mask` is true, the member receives only the caller's
    mask. If `go_backwards` is true, its y is time-reversed, and it needs a `config`.
    """

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Array, State]: ...


@runtime_checkable
class TrainableMember(RecurrentMember, Protocol):
    """The tape is opaque: only the member that returned it reads it."""

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[Array, State, object]: ...

    def backward(
        self,
        tape: object,
        dy: ArrayLike | None,
        dstate: StateLike = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients: ...


class PoolableMember(TrainableMember, Protocol):
    """What Last and Pooled call on the layer that they wrap."""

    @property
    def config(self) -> Config: ...

    def __call__(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = ...,
    ) -> tuple[Array, State]: ...

    def forward(
        self,
        x: ArrayLike,
        state: StateLike = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = ...,
        seed: int | None = None,
    ) -> tuple[Array, State, object]: ...


class HasConfig(Protocol):
    @property
    def config(self) -> Config: ...


@runtime_checkable
class HasStateDict(Protocol):
    def state_dict(self) -> dict[str, Array]: ...


@runtime_checkable
class Quantizable(Protocol):
    def quantize(self, precision: Literal["int16", "int8"]) -> object: ...


class OutputAdapter(ABC):
    """A recurrent member that transforms its y, and can provide what Last and Pooled require.

    It is a base class, because `isinstance` with a protocol is too slow to run in each call.
    """

    @abstractmethod
    def _select_last_output(self) -> RecurrentMember:
        """Returns a view of the layer whose last output is that of the last active step."""

    @abstractmethod
    def _select_sequence_output(self) -> RecurrentMember:
        """Returns a view of the layer whose y is one array of all steps, zero where masked."""
