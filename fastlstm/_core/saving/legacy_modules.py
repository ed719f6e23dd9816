"""Resolves the private module paths in the pickles of earlier releases.

A legacy module is synthesized when a pickle imports it, and its attributes resolve to the current
objects. This requires that no real module has its name.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each package, the legacy modules that defined its exports.
_LEGACY_MODULES = {
    "fastlstm": "_config _layer _layers _module _quantized _runtime _stream _tape",
    "fastlstm.interop": "_files _keras_live _keras_recurrent _onnx_export _state_dict _tf1 _torch",
    "fastlstm.models": "_forecaster _language_model _sequence_models _tagger",
    "fastlstm.nn": "_elementwise _embedding _layer _linear _losses _optimizers _sequential "
    "_summaries",
    "fastlstm.reference": "sequence",
    "fastlstm.torch": "_accelerate _cells _layers",
}

# Maps the legacy path of each unexported name to its current path. A name that has not moved maps
# to itself, so that a test fails when it moves.
MOVED_NAMES = {
    "fastlstm._activations.Activation": "fastlstm._core.activation_names.Activation",
    "fastlstm._module.Mismatch": "fastlstm._core.module.Mismatch",
    "fastlstm._module.rebuild": "fastlstm._core.saving.saveable.deserialize",
    "fastlstm.interop._keras_recurrent.Habits": "types.SimpleNamespace",
    "fastlstm.models._scaling.Scaling": "fastlstm._migration.models.Scaling",
    "fastlstm.models._windows.Framing": "fastlstm._migration.models.Framing",
    "fastlstm.torch._accelerate._new_instance": (
        "fastlstm._migration.torch_subclasses.create_empty_module"
    ),
    "fastlstm.torch._plan.plan_from": "fastlstm.torch._layer_spec.parse_layer_spec",
}

_LEGACY_MODULE_PATHS = {path.rpartition(".")[0] for path in MOVED_NAMES} | {
    f"{package}.{module}"
    for package, modules in _LEGACY_MODULES.items()
    for module in modules.split()
}


def _make_module_getattr(module_name: str) -> Callable[[str], object]:
    """Returns the `__getattr__` function of the legacy module `module_name`."""

    def resolve_attribute(name: str) -> object:
        if path := MOVED_NAMES.get(f"{module_name}.{name}"):
            new_module, _, new_name = path.rpartition(".")
            return getattr(import_module(new_module), new_name)
        package = import_module(module_name.rpartition(".")[0])
        if name not in package.__all__:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(package, name)

    return resolve_attribute


class _LegacyModuleImporter:
    """A meta path finder and loader for the legacy modules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # ModuleSpec's annotation requires importlib.abc.Loader, which is slow to import.
        return ModuleSpec(name, self) if name in _LEGACY_MODULE_PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None selects the default module creation."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _make_module_getattr(module.__name__)


def install_legacy_importer() -> None:
    """Appends the importer to `sys.meta_path`, so that real modules take precedence."""
    sys.meta_path.append(_LegacyModuleImporter())
