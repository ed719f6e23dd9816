"""A post-import hook."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def call_after_import(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` after the module `name` is imported, or immediately if it already is."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _PostImportFinder(name, callback))


class _PostImportFinder:
    """A meta path finder that delegates to the other finders, and wraps their loader."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._is_delegating = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_delegating:
            return None
        self._is_delegating = True
        try:
            spec = find_spec(name)
        finally:
            self._is_delegating = False
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_module_with_callback(module: ModuleType) -> None:
                exec_module(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback()

            spec.loader.exec_module = exec_module_with_callback  # type: ignore[method-assign]
        return spec
