"""Makes pickles refer to `fastlstm.LSTM` instead of the private module that defines it."""

import sys


def set_public_module(package_name: str) -> None:
    """Sets the `__module__` of each export, which pickle records, to `package_name`.

    `inspect.getsource` still works for functions and methods, but not for classes, which it
    searches for in the file of their `__module__`.
    """
    package = sys.modules[package_name]
    for name in package.__all__:
        getattr(package, name).__module__ = package_name
