"""Stateful inference, in single steps or in chunks."""

from typing import Generic, NoReturn, TypeVar, cast

from numpy.typing import ArrayLike

from fastlstm._core.checks import call_checks, scalar_checks, stream_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import State, StateLike
from fastlstm._core.config import Config
from fastlstm._core.native import NativeStream, NativeWeights
from fastlstm._core.parameters import Parameters

MAX_BATCH_SIZE = 2**24

# With a type parameter list, mypy would infer invariance from the setter of `state`.
StateType = TypeVar("StateType", bound=State, default=State, covariant=True)


class Stream(Generic[StateType]):
    """The state of `batch_size` sequences, created by a layer's `stream`.

    It uses the layer's current weights. Its output is bitwise identical to that of one call on the
    whole sequence. A failed call leaves the state unchanged. Concurrent calls are serialized.
    """

    def __init__(self, config: Config, params: Parameters[NativeWeights], batch_size: int) -> None:
        if config.bidirectional or config.reverse:
            option = "bidirectional" if config.bidirectional else "reverse"
            raise ValueError(f"{option} is True, expected False: a stream requires a causal layer.")
        self._config = config
        self._params = params
        self._batch_size = scalar_checks.validate_integer(
            "batch_size", batch_size, 1, MAX_BATCH_SIZE
        )
        self._native = NativeStream(params.snapshot.engine, self._batch_size)

    @property
    def batch_size(self) -> int:
        return self._batch_size

    def step(
        self, x: ArrayLike, *, rows: ArrayLike | None = None, out: Array | None = None
    ) -> Array:
        """Runs one step: (B, I) -> (B, H), or (I,) -> (H,) for one sequence.

        Args:
            x: One input vector for each selected sequence.
            rows: Selects sequences, by distinct batch indices in the order of x, or by `batch_size`
                booleans. The others keep their state and are not computed. None selects all.
            out: The output array for y, which avoids an allocation.
        """
        return self._native.step(self._params.snapshot.engine, x, rows, out)

    def __call__(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        out: Array | None = None,
    ) -> Array:
        """Runs a chunk of steps: (T, B, I) -> (T, B, H) in the layer's axis order.

        One sequence may be (T, I) -> (T, H). The keywords are those of the layer and of `step`.
        """
        weights = self._params.snapshot.engine
        return self._native.advance(weights, x, rows, out, lengths, mask, reset)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Zeroes the state of the sequences in `rows`, by default all."""
        self._native.reset(stream_checks.check_rows(self._batch_size, rows))

    @property
    def state(self) -> StateType:
        """A read-only copy of h, or of (h, c) for an LSTM, each (L, batch_size, H).

        To change the state, assign this property, or call `reset`.
        """
        state = self._native.get_state()
        for component in call_checks.split_state(state):
            component.flags.writeable = False
        return cast("StateType", state)

    @state.setter
    def state(self, state: StateLike) -> None:
        self._native.set_state(stream_checks.check_state(self._config, self._batch_size, state))

    def capsule(self) -> object:
        """Returns a PyCapsule of the `fastlstm_stream` that `fastlstm.h` declares.

        It is valid for the lifetime of this stream. Compiled code uses the weights that the layer
        had at this stream's last call from Python, including this one.
        """
        return self._native.get_capsule(self._params.snapshot.engine)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Stream cannot be copied or pickled. Store its layer and its state instead."
        )
