"""Compares the table of functions in docs/interop.md with their signatures."""

import inspect
import re
from pathlib import Path

import pytest

from fastlstm import interop

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "interop.md"


@pytest.mark.parametrize("name", [name for name in interop.__all__ if name.islower()])
def test_documented_signature_matches_function(name):
    (documented,) = re.findall(
        rf"^\| `{name}(\(.*?)(?:, \.\.\.\))?`", MANUAL_PATH.read_text("utf-8"), re.M
    )
    parameters = inspect.signature(getattr(interop, name)).parameters.values()
    actual = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    assert str(actual).startswith(documented.replace('"', "'"))
