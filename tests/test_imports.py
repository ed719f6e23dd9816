"""The package's import rules, checked on its syntax trees.

Imports inside functions and under `TYPE_CHECKING` count too.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fastlstm

PACKAGE_DIRECTORY = Path(fastlstm.__file__).parent
LAYER_BINDINGS = {"_fastlstm.Layer", "_fastlstm.create_stream"}


def list_imported_names(tree, package):
    """Returns absolute dotted names: `from a import b` gives "a.b"."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def list_attribute_names(tree):
    """Returns "a.b" for each attribute access on a plain name."""
    return [
        f"{node.value.id}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    ]


def is_in_package(module, package):
    return f"{module}.".startswith(f"{package}.")


@pytest.fixture(scope="module")
def parsed_modules():
    """The syntax tree and the imported names of each module, by module name."""
    modules = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        tree = ast.parse(path.read_text("utf-8"))
        imported_names = list_imported_names(tree, package=".".join(parts[:-1]))
        modules[".".join(parts).removesuffix(".__init__")] = tree, imported_names
    return modules


@pytest.fixture(scope="module")
def import_graph(parsed_modules):
    """Maps each module to the modules of fastlstm that it imports."""
    graph = {}
    for module, (_, imported_names) in parsed_modules.items():
        imported_modules = {
            name if name in parsed_modules else name.rpartition(".")[0] for name in imported_names
        }
        # Importing a module first runs each parent package that the importer is not inside.
        imported_modules |= {
            package
            for package in parsed_modules
            if not is_in_package(module, package)
            and any(is_in_package(name, package) for name in imported_modules)
        }
        graph[module] = imported_modules & parsed_modules.keys()
    assert "fastlstm._core.config" in graph["fastlstm"]
    return graph


def test_import_graph_is_acyclic(import_graph):
    try:
        TopologicalSorter(import_graph).prepare()
    except CycleError as error:
        pytest.fail(f"Import cycle: {' imports '.join(reversed(error.args[1]))}", pytrace=False)


def test_core_imports_no_adapter(import_graph):
    allowed_packages = ["fastlstm._core", "fastlstm._migration"]
    violations = [
        (module, dependency)
        for module, dependencies in import_graph.items()
        if is_in_package(module, "fastlstm._core")
        for dependency in sorted(dependencies)
        if not any(is_in_package(dependency, package) for package in allowed_packages)
    ]
    assert violations == []


def test_only_router_imports_aten_and_custom_op_backends(import_graph):
    backends = {"fastlstm.torch._backends.aten", "fastlstm.torch._backends.custom_op"}
    importers = [module for module, dependencies in import_graph.items() if dependencies & backends]
    assert importers == ["fastlstm.torch._functional"]


def test_only_native_module_uses_layer_bindings(parsed_modules):
    callers = [
        module
        for module, (tree, imported_names) in parsed_modules.items()
        if LAYER_BINDINGS.intersection(imported_names + list_attribute_names(tree))
    ]
    assert callers == ["fastlstm._core.native"]
