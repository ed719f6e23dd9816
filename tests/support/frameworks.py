"""Imports of the optional frameworks that tests compare against."""

import re
from importlib import import_module

import pytest

from fastlstm._core.extras import explain_missing_build

PACKAGES = ["flax", "h5py", "jax", "keras", "ml_dtypes", "onnx", "onnxruntime", "torch"]
IMPORT_PATTERN = re.compile(f"^(?:import|from) ({'|'.join(PACKAGES)})\\b", re.M)


is_required = False  # Set by the option --require-frameworks


def import_or_skip(name, reason=None):
    """Like `pytest.importorskip`. If `is_required`, it skips only for a missing build."""
    __tracebackhide__ = True
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        explanation = explain_missing_build(error.name)
        if is_required and not explanation:
            raise
        hint = f'{error.name} needs the extra frameworks: pip install ".[frameworks]"'
        pytest.skip(explanation or reason or hint, allow_module_level=True)


def skip_unless_importable(source):
    """Skips the test if a framework that `source` imports is not installed."""
    for name in IMPORT_PATTERN.findall(source):
        import_or_skip(name)
