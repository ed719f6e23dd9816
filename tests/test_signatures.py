"""Annotations are lazy, so `inspect.signature` raises for a name that only type checkers see."""

import inspect

import pytest

from tests.support.frameworks import import_or_skip


@pytest.mark.parametrize(
    "package", ["", ".nn", ".reference", ".interop", ".models", ".plot", ".torch", ".jax", ".keras"]
)
def test_public_callables_have_signatures(package):
    if package in (".torch", ".jax", ".keras"):
        import_or_skip(package[1:])
    module = import_or_skip(f"fastlstm{package}")
    exports = [getattr(module, name) for name in module.__all__]
    methods = [
        method
        for export in filter(inspect.isclass, exports)
        for name, method in inspect.getmembers(export, inspect.isfunction)
        if not name.startswith("_") and method.__module__.startswith("fastlstm")
    ]
    for function in filter(callable, exports + methods):
        assert isinstance(inspect.signature(function), inspect.Signature)
