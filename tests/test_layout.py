"""What the import contract cannot say about the source's layout."""

import ast
import collections
import graphlib
from pathlib import Path

import grimp
import pytest

CHECKOUT = Path(__file__).parents[1]
PACKAGES = [CHECKOUT / name for name in ("edgepool", "ops", "scheduler", "worker")]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("edgepool", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_package_has_few_loose_modules_and_each_folder_says_what_it_holds(package):
    assert len(list(package.glob("*.py"))) <= 12
    for folder in {path.parent for path in package.rglob("*.py")}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text())), folder


def test_no_two_classes_share_a_name():
    """A layer may have the name of the primitive that it lowers to."""
    places = collections.defaultdict(list)
    for path in {path.resolve() for package in PACKAGES for path in package.rglob("*.py")}:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path.parent.name)
    assert len(places) > 300
    shared = {name: sorted(folders) for name, folders in places.items() if len(folders) > 1}
    assert {name: x for name, x in shared.items() if x != ["compiler", "layers"]} == {}
