import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import _fastlstm
import fastlstm
from fastlstm._core import runtime
from tests.support import frameworks

pytest.register_assert_rewrite(
    "tests.support.assertions",
    "tests.support.platforms",
    "tests.support.problems",
    "tests.support.resident_memory",
)

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "random", settings.get_profile("seeded"), derandomize=False, max_examples=2000
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-frameworks",
        action="store_true",
        help="fail, not skip, if a package is missing that this Python can install",
    )
    parser.addoption(
        "--pass-record",
        type=Path,
        metavar="PATH",
        help="deselect the tests that this file lists, and append those that pass",
    )


def pytest_configure(config):
    frameworks.is_required = config.getoption("require_frameworks")


class FrameworkModule(pytest.Module):
    """Skips a test module at collection if a framework that it imports is not installed."""

    def collect(self):
        frameworks.import_or_skip(self.path.parent.name)
        frameworks.skip_unless_importable(self.path.read_text("utf-8"))
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    is_framework_test = module_path.parent.name in ("jax", "keras", "torch")
    return FrameworkModule.from_parent(parent, path=module_path) if is_framework_test else None


@pytest.hookimpl(tryfirst=True)  # The markers must exist before `-m` filters by them.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if hasattr(item, "callspec") and "isa" in item.callspec.params:
            item.add_marker(pytest.mark.isa(name=item.callspec.params["isa"]))
    record_path = config.getoption("pass_record")
    if record_path and record_path.exists():
        passed_ids = set(record_path.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed_ids])
        items[:] = [item for item in items if item.nodeid not in passed_ids]


def pytest_terminal_summary(terminalreporter, config):
    if record_path := config.getoption("pass_record"):
        lines = [f"{report.nodeid}\n" for report in terminalreporter.getreports("passed")]
        with record_path.open("a", encoding="utf-8") as record:
            record.write("".join(lines))


@pytest.fixture(params=fastlstm.info()["available_isas"])
def isa(request, monkeypatch):
    """Selects each available ISA for the layers that the test creates."""
    monkeypatch.setattr(runtime, "isa", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _reset_thread_count():
    yield
    _fastlstm.set_core_count_override(0)
    fastlstm.set_num_threads(None)


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real data sets and pretrained models."""
    directory = os.environ.get("FASTLSTM_TEST_DATA")
    if not directory:
        pytest.skip("FASTLSTM_TEST_DATA is unset, expected the directory of real data and models")
    return Path(directory).resolve()
