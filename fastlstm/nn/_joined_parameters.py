"""The parameters of a Sequential, named "<member index>.<name>"."""

from collections.abc import Iterable, Mapping, Sequence

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.parameters import Parameters, Snapshot


class JoinedParameters(Parameters[None]):
    """A view of the parameters of `layers`. Assignments are forwarded to the layers."""

    def __init__(self, layers: Sequence[object]) -> None:
        self._by_index: dict[str, Parameters[object]] = {}
        for index, layer in enumerate(layers):
            params = getattr(layer, "params", None)
            if isinstance(params, Parameters):
                self._by_index[str(index)] = params
        ids = [id(params) for params in self._by_index.values() if params]
        if len(set(ids)) < len(ids):
            duplicate_id = max(ids, key=ids.count)
            indices = [key for key, params in self._by_index.items() if id(params) == duplicate_id]
            raise ValueError(
                f"Layers {', '.join(indices)} are the same layer with weights, expected it once in "
                "the Sequential."
            )

    @property
    def snapshot(self) -> Snapshot[None]:  # type: ignore[override]
        groups = [(index, params.snapshot.arrays) for index, params in self._by_index.items()]
        return Snapshot(join_by_index(groups), None)

    def set_unchecked(self, arrays: dict[str, Array]) -> None:
        for index, group in split_by_index(arrays).items():
            self._by_index[index].set_unchecked(group)


def join_by_index(groups: Iterable[tuple[int | str, Mapping[str, Array]]]) -> dict[str, Array]:
    """Merges the arrays of several members, and prefixes each name with the member's index."""
    return {f"{index}.{name}": array for index, group in groups for name, array in group.items()}


def split_by_index(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    """Inverts `join_by_index`."""
    groups: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        index, _, name = key.partition(".")
        groups.setdefault(index, {})[name] = array
    return groups
