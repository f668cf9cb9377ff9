"""What the import contract cannot say about the source's layout."""

import ast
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
