"""Fixtures for the whole suite."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("EDGEPOOL_URL", None)
os.environ.setdefault("EDGEPOOL_CACHE", str(Path(__file__).parents[1] / "build" / "cache"))

pytest_plugins = ["tests.support.draws", "tests.support.markers", "tests.support.pools"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EDGEPOOL_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class MissingOracles:
    """The two oracles publish no wheels for this Python, so what imports them is skipped."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name in ("onnxruntime", "ai_edge_litert"):
            pytest.skip(f"{name} has no wheel for this Python", allow_module_level=True)


if sys.version_info >= (3, 15):
    sys.meta_path.append(MissingOracles)


@pytest.fixture(scope="session")
def data():
    """The folder of other people's models and test vectors, which a plain clone lacks."""
    if not (folder := os.environ.get("EDGEPOOL_TEST_DATA")):
        pytest.skip("EDGEPOOL_TEST_DATA is not set")
    assert (Path(folder) / "corpus").is_dir(), f"{folder} has no corpus folder"
    return Path(folder)


@pytest.fixture(scope="session")
def benchmark_model():
    """Gives the path of a large pretrained model by name, fetching it on first use."""
    from benchmarks.models import model_path

    return model_path


@pytest.fixture(params=["reference", "neon", "opencl"])
def backend(request):
    return request.param


@pytest.fixture(params=["neon", "opencl"])
def fast_backend(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def only_listed_kernels():
    """`edgepool warm` must have compiled whatever kernel any test comes to need."""
    yield
    if library := sys.modules.get("edgepool.ops.neon.jit.library"):
        from edgepool.ops.neon.catalogue import all_kernels

        assert not library._loaded.keys() - set(all_kernels(library.instruction_set()))
