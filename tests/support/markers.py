"""Marks each test by what it uses and where it lies, for `make check` to choose by."""

import functools
import inspect
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SIGNS = {
    "cluster": re.compile(r"\b(Cluster|Network|Pool\.local|start_server)\(|--workers"),
    "download": re.compile(
        r'\b(hf_hub_download|model_path|EDGEPOOL_TEST_DATA)\b|"uv"|examples/|EXAMPLES'
    ),
    "sweep": re.compile(r"@given\b|\b(load_model_tests|fuzz)\("),
}
"""What gives a marker, when it stands in the source of a test or of one of its fixtures."""

FOLDERS = {"ops/kernels": "sweep", "ops/neon": "sweep", "ops/opencl": "sweep"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = [defined[-1].func for defined in item._fixtureinfo.name2fixturedefs.values()]
        for function in (item.function, *fixtures):
            for marker in markers_of(function):
                item.add_marker(marker)
        for folder, marker in FOLDERS.items():
            if item.path.is_relative_to(TESTS / folder):
                item.add_marker(marker)


@functools.cache
def markers_of(function):
    source = inspect.getsource(function)
    return [marker for marker, sign in SIGNS.items() if sign.search(source)]
