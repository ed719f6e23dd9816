"""Unpickles the user-defined subclasses that `accelerate` converted in format version 1.

It imports fastlstm.torch, which imports `torch_modules`, so merging the two would form a cycle.
"""

from fastlstm.torch._modules.mixins import get_accelerated_class


def create_empty_module(original_class: type) -> object:
    return object.__new__(get_accelerated_class(original_class))
