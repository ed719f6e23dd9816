"""Parses a pickle as data, without importing or calling any global that it references."""

import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, ClassVar

from fastlstm.interop import _limits


class ObjectStub:
    """Replaces an object in a pickle, and records the arguments and state that would build it.

    Each global in the pickle becomes a subclass, whose `global_name` is its qualified name.
    """

    global_name: ClassVar[str]  # Of the object's class or factory function
    arguments: tuple[object, ...]
    state: object
    dict_items: dict[object, object]
    list_items: list[object]

    def __new__(cls, /, *arguments: object, **keywords: object) -> object:  # type: ignore[misc]
        # Protocols before 4 reference a nested class as getattr(outer_class, name).
        if cls.global_name in ("__builtin__.getattr", "builtins.getattr"):
            return _create_stub_class(str(arguments[1]))
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.dict_items = {}
        self.list_items = []
        if cls.global_name == "collections.OrderedDict":
            # Python 2 pickled the items as the constructor's argument.
            self.dict_items.update(*arguments)
        return self

    def __call__(self, /, *arguments: object) -> object:
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.dict_items[key] = value

    def extend(self, items: Iterable[object]) -> None:
        self.list_items += items


def _create_stub_class(global_name: str) -> type:
    return type("ObjectStub", (ObjectStub,), {"global_name": global_name})


def get_global_name(value: object) -> str:
    """Returns the qualified name that a stub, or a stub class, replaces."""
    if isinstance(value, ObjectStub) or (isinstance(value, type) and issubclass(value, ObjectStub)):
        return value.global_name
    raise TypeError(f"The pickle has a {type(value).__name__}, expected a class or a function")


def read_pickle(file: IO[bytes], load_persistent_id: Callable[[object], object]) -> object:
    """Returns the next pickle in `file`, with an ObjectStub for each object of a global."""
    start = file.tell()
    # The unpickler allocates memory according to length fields and memo indices. This pass
    # validates both first.
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        is_memo_index = opcode.name.endswith("PUT")
        if is_memo_index and isinstance(argument, int) and argument > opcode_index + 1:
            raise pickle.UnpicklingError(
                f"The memo index is {argument}, expected at most {opcode_index + 1}"
            )
    file.seek(start)
    return _StubUnpickler(file, load_persistent_id).load()


class _StubUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], load_persistent_id: Callable[[object], object]) -> None:
        super().__init__(file, encoding="latin1")  # latin1 decodes every Python 2 string.
        self._load_persistent_id = load_persistent_id
        self._stub_classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        global_name = f"{module}.{name}"
        if global_name not in self._stub_classes:
            _limits.check_item_count(len(self._stub_classes))
            self._stub_classes[global_name] = _create_stub_class(global_name)
        return self._stub_classes[global_name]

    def persistent_load(self, persistent_id: object) -> object:
        return self._load_persistent_id(persistent_id)
