"""A real driver is made to fail, mostly by macros that its compiler is told to define."""

import json

import numpy as np
import pytest

import edgepool
from edgepool.ops.errors import DeviceError, InputError, Unsupported
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.driver.platforms import list_devices

BUILDS_NOTHING = "-Dkernel=broken"
BUILDS_NO_REDUCTION = "-Dneutral=0"
COMPUTES_NOTHING = "-Dif(c)=if(1)"
NEVER_ENDS = "-Dif(c)=if(({while(1);1;}))"

JOB = """
import json, sys, numpy as np, edgepool
side, backends = int(sys.argv[1]), sys.argv[2:] or None
graph = edgepool.Graph()
table = graph.elementwise_binary(graph.input("x", [1, side]), np.ones((side, 1), "f4"), "Add")
graph.output("y", graph.reduce(table, "Max"))
try:
    session = edgepool.Session(graph, backends)
    y = session.run({"x": np.full((1, side), 2, np.float32)})["y"]
    print(json.dumps([*session.backends_used, float(y)]))
except edgepool.Error as error:
    print(json.dumps([type(error).__name__, str(error)]))
"""
ROWS = np.linspace(-2, 2, 24, dtype=np.float32).reshape(6, 4)


def summing(backends):
    graph = edgepool.Graph()
    graph.output("y", graph.reduce(graph.input("x", [1, 4]), "Sum", 1))
    return edgepool.Session(graph, backends)


@pytest.fixture
def on_pocl(monkeypatch):
    """Picks the CPU device. No test hangs a real GPU, fills it or runs broken kernels on it."""
    number = next(device.number for device in list_devices() if not device.is_gpu)
    monkeypatch.setenv("EDGEPOOL_OPENCL_DEVICE", str(number))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (BUILDS_NOTHING, "cannot build the kernel"),
        (BUILDS_NO_REDUCTION, "cannot build the kernel of lines.cl"),
        (COMPUTES_NOTHING, "answers wrongly"),
    ],
)
def test_a_bad_driver_is_taken_out_once(monkeypatch, caplog, on_pocl, options, reason):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", options)
    session = summing(["opencl", "reference"])
    for _ in range(2):
        np.testing.assert_allclose(session.map({"x": ROWS})["y"], ROWS.sum(1), 1e-6)
    assert session.backends_used == {"reference"}
    assert caplog.text.count(reason) == 1


def test_with_no_backend_left_the_error_has_the_reason_and_the_mend(monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", BUILDS_NO_REDUCTION)
    with pytest.raises(DeviceError, match=r"cannot build the kernel.*Allow another backend"):
        summing(["opencl"]).map({"x": ROWS})


def test_a_device_that_hangs_is_taken_out(python, on_pocl):
    options = {"PYOPENCL_BUILD_OPTIONS": NEVER_ENDS, "EDGEPOOL_OPENCL_TIMEOUT": 2}
    done = python("-c", JOB, "4", "opencl", "reference", **options)
    assert json.loads(done.stdout) == ["reference", 3]
    assert "hangs: it has not answered for 2 seconds" in done.stderr


def test_a_device_that_is_out_of_memory_is_taken_out(python, on_pocl):
    done = python("-c", JOB, "8200", "opencl", "reference", POCL_MEMORY_LIMIT=1)
    assert json.loads(done.stdout) == ["reference", 3]
    assert "is out of memory" in done.stderr


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)


def test_with_no_driver_the_default_backends_work(python, no_driver):
    assert json.loads(python("-c", JOB, "4").stdout) == ["neon", 3]
    asking = "from edgepool.ops.runtime.registry import present; print(*present())"
    assert python("-c", asking).stdout == "neon reference\n"


def test_with_no_driver_naming_the_backend_gives_the_mend(python, no_driver):
    kind, message = json.loads(python("-c", JOB, "4", "opencl").stdout)
    assert kind == "Unsupported"
    assert "Install the GPU's driver" in message


def test_a_driver_registered_twice_gives_each_device_once(python, no_driver, tmp_path):
    counting = (
        "from edgepool.ops.opencl.driver.platforms import list_devices; print(len(list_devices()))"
    )
    for name in ("one", "two"):
        (tmp_path / f"{name}.icd").write_text("libpocl.so.2")
    assert python("-c", counting).stdout == "1\n"


def test_a_device_that_does_not_exist_is_refused_with_those_that_do(monkeypatch):
    monkeypatch.setenv("EDGEPOOL_OPENCL_DEVICE", "99")
    with pytest.raises(Unsupported, match="Set EDGEPOOL_OPENCL_DEVICE to 0 for"):
        OpenCLBackend()


@pytest.mark.parametrize("variable", ["EDGEPOOL_OPENCL_TIMEOUT", "EDGEPOOL_OPENCL_TUNING"])
@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_setting_that_is_no_time_is_refused(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(InputError, match=f"{variable} is '{text}'"):
        OpenCLBackend()
