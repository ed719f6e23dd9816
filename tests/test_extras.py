"""The errors for a missing optional package, and their agreement with pyproject.toml."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from fastlstm._core import extras
from tests.support import frameworks


def simulate_missing_package(monkeypatch, package, minor_version):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, minor_version)))


@pytest.mark.parametrize(
    ("package", "minor_version", "expected"),
    [
        ("h5py", 14, "'extra'. In a clone"),
        ("onnx", 15, "'extra'. In a clone"),
        ("h5py", 15, "But h5py has no build for Python 3.15. It works on Python 3.14."),
        ("keras", 15, "But keras requires h5py, which has no build for Python 3.15."),
    ],
)
def test_import_error_names_the_extra_and_any_missing_build(
    monkeypatch, package, minor_version, expected
):
    simulate_missing_package(monkeypatch, package, minor_version)
    with pytest.raises(ImportError) as error, extras.require_extra("extra"):
        __import__(package)
    assert expected in str(error.value)
    assert str(error.value).endswith('pip install ".[extra]"')


@pytest.mark.parametrize(
    ("package", "minor_version", "is_required", "expected_type", "expected_text"),
    [
        ("h5py", 15, True, pytest.skip.Exception, "no build for Python 3.15"),
        ("h5py", 14, True, ModuleNotFoundError, "h5py"),
        ("onnx", 15, True, ModuleNotFoundError, "onnx"),
        ("onnx", 15, False, pytest.skip.Exception, "extra frameworks"),
    ],
)
def test_required_package_is_skipped_only_if_it_has_no_build(
    monkeypatch, package, minor_version, is_required, expected_type, expected_text
):
    simulate_missing_package(monkeypatch, package, minor_version)
    monkeypatch.setattr(frameworks, "is_required", is_required)
    with pytest.raises((ModuleNotFoundError, pytest.skip.Exception), match=expected_text) as error:
        frameworks.import_or_skip(package)
    assert error.type is expected_type


def test_missing_builds_are_the_packages_that_pyproject_omits():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    environment = {"python_version": "3.15", "platform_machine": "x86_64"}
    omitted = {
        requirement.name.removesuffix("-cpu")
        for lines in settings["project"]["optional-dependencies"].values()
        for requirement in map(Requirement, lines)
        if requirement.marker and not requirement.marker.evaluate(environment)
    }
    assert omitted - {"numpy"} == set(extras._MISSING_BUILDS)  # NumPy's entry is a version limit.
