from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def arm_python():
    path = Path(__file__).parents[2] / "build/arm/python"
    assert path.exists(), "run these tests by `make test-arm`"
    return path
