"""Runs at interpreter startup in each child process of `python -m fastlstm.torch`.

The process may not use PyTorch or may lack fastlstm, so the import waits until it imports torch.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path


def _enable_engine() -> None:
    package = find_spec("fastlstm")
    if package and package.origin and Path(package.origin).parent == _PACKAGE_DIRECTORY:
        import_module("fastlstm.torch._runner.processes").enable_in_this_process()


_DIRECTORY = Path(__file__).parent
_PACKAGE_DIRECTORY = _DIRECTORY.parents[2]

run_path(str(_PACKAGE_DIRECTORY / "_core" / "import_hook.py"))["call_after_import"](
    "torch", _enable_engine
)

# This module shadows any other sitecustomize on sys.path, so import that one too.
sys.path[:] = [entry for entry in sys.path if Path(entry) != _DIRECTORY]
_this_module = sys.modules.pop(__name__)
if find_spec(__name__):
    import_module(__name__)
else:
    sys.modules[__name__] = _this_module
