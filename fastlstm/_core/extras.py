"""Optional dependencies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Maps each package that pyproject.toml omits on Python 3.15 to the requirement without a build.
_MISSING_BUILDS = {
    "h5py": "h5py",
    "keras": "h5py",
    "neuralforecast": "ray",
    "onnxruntime": "onnxruntime",
    "tensorflow": "tensorflow",
}


def explain_missing_build(module_name: str | None) -> str | None:
    """Returns why this Python cannot install the module's package, or None if it can."""
    package = (module_name or "").partition(".")[0]
    if sys.version_info < (3, 15) or package not in _MISSING_BUILDS:
        return None
    cause = _MISSING_BUILDS[package]
    subject = package if cause == package else f"{package} requires {cause}, which"
    return f"{subject} has no build for Python 3.15. It works on Python 3.14."


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Converts ModuleNotFoundError to an ImportError that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        explanation = explain_missing_build(error.name)
        hint = f"But {explanation} With that Python, in" if explanation else "In"
        raise ImportError(
            f"Module {error.name} is not installed. It is in fastlstm's extra {extra!r}. "
            f'{hint} a clone of fastlstm, run: pip install ".[{extra}]"'
        ) from error
