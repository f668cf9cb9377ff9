"""Validation, transfers and memory."""

import gc

import numpy as np
import psutil
import pytest

import edgepool
from edgepool.graph import as_graph
from edgepool.ops.compiler import primitives as p
from edgepool.ops.errors import BindingError
from edgepool.ops.immutable import immutable
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.driver.platforms import list_devices
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends
from tests.ops.opencl.cases import CASES, along, convolution, elementwise, given, op, values


def doubling(size):
    graph = edgepool.Graph()
    x, z = graph.input("x", [size]), graph.input("z", [size])
    graph.output("y", graph.elementwise_binary(graph.activation(x, "Linear", 2), z, "Add"))
    return graph.build()


def test_validating_touches_no_driver(python):
    script = (
        "import sys; from tests.ops.opencl.cases import CASES;"
        "from edgepool.ops.opencl.backend import OpenCLBackend;"
        "print(set(map(OpenCLBackend.validate, CASES.values())), 'pyopencl' in sys.modules)"
    )
    assert python("-c", script).stdout == "{None} False\n"


def test_what_has_no_kernel_is_refused_with_a_reason():
    @immutable
    class Unknown(p.Primitive):
        pass

    through_float64 = elementwise([given(3)], ("Cast", (0,), "float64"), ("Cast", (1,), "int32"))
    assert "float64" in OpenCLBackend.validate(through_float64)
    assert "not float16" in OpenCLBackend.validate(along(p.Softmax(False), (1, 3, 1), "float16"))
    assert "no kernel for Unknown" in OpenCLBackend.validate(op(Unknown(), [given(3)], (3,)))


def test_only_a_gpu_is_used_unasked():
    assert OpenCLBackend.is_present() == list_devices()[0].is_gpu


def test_a_frugal_backend_does_without_winograd(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path))
    monkeypatch.setenv("EDGEPOOL_OPENCL_TUNING", "0")
    backend, layer = OpenCLBackend(), convolution((1, 16, 16, 64), 64, 3, pad=1)
    assert "winograd" in backend.create(layer).variant.name
    backend.frugal = True
    assert "winograd" not in backend.create(layer).variant.name


def test_a_misaligned_buffer_is_refused_and_the_old_binding_stays(opencl):
    workload = opencl.create(CASES["running sum"])
    x, result = np.ones(3 * 17 * 2 + 1, np.float32), np.empty((3, 17, 2), np.float32)
    source, output = opencl.holding(x), opencl.holding(result.ravel())
    workload.bind([source], output)
    with pytest.raises(BindingError, match="multiples of 32 bytes"):
        workload.rebind_input(0, source.part(4, x.dtype, x.size - 1))
    workload.execute()
    opencl.read(output, result)
    assert result[2, :, 1].tolist() == list(range(1, 18))


@pytest.mark.parametrize("shares_memory", [True, False])
@pytest.mark.parametrize("size", [1, 1001, 18_000_001])
def test_data_comes_back_whether_mapped_or_copied(shares_memory, size):
    backend = OpenCLBackend()
    backend.device.shares_memory = shares_memory
    x, result = values(size), np.empty(size, np.float32)
    buffer = backend.allocate(x.nbytes + 64).part(64, x.dtype, size)
    backend.write(buffer, x)
    backend.read(buffer, result)
    np.testing.assert_array_equal(result, x)


def test_batches_that_go_up_early_keep_their_own_rows():
    executor = Executor(doubling(5), ["opencl"], Backends())
    batch = executor.specialised(dict.fromkeys("xz", np.zeros(5, np.float32))).chunked.batch_rows
    rows = 3 * batch + 1
    x, z = values((rows, 5)), values((rows, 10))[:, ::2]
    for _ in range(2):
        np.testing.assert_array_equal(executor.map({"x": x, "z": z}, rows)["y"], 2 * x + z)
        x += 1


def test_a_prefetched_array_is_already_on_the_device(opencl):
    x, result = np.ones(9, np.float32), np.empty(9, np.float32)
    buffer = opencl.holding(np.zeros_like(x))
    opencl.prefetch([x])
    x += 1
    for expected in (1, 2):  # What was staged serves once.
        opencl.write(buffer, x)
        opencl.read(buffer, result)
        assert set(result) == {expected}


def test_memory_is_flat_over_10_000_runs():
    executor = Executor(doubling(4096), ["opencl"], Backends())
    inputs = dict.fromkeys("xz", values(4096))

    def memory_after(runs):
        for _ in range(runs):
            executor.run(inputs)
        gc.collect()
        return psutil.Process().memory_info().rss

    # A leak shows in every stretch. The system paging this process back in shows in one.
    memory_after(1000)
    assert any(-memory_after(0) + memory_after(10_000) < 2**20 for _ in range(3))


def test_a_rare_number_of_rows_borrows_a_larger_program_and_a_usual_one_gets_its_own():
    graph = edgepool.Graph()
    x = graph.input("x", [3])
    graph.output("y", graph.activation(x, "Linear", 2.0))
    executor = Executor(as_graph(graph), ["opencl"], Backends())
    rows, sizes = np.arange(48, dtype=np.float32).reshape(16, 3), []
    for count in (16, 15, 9, 1, *[4] * 32):
        np.testing.assert_array_equal(
            executor.map({"x": rows[:count]}, count)["y"], 2 * rows[:count]
        )
        sizes.append(set(executor.specialised({"x": rows[0]}).chunked._programs))
    assert (sizes[3], sizes[-1]) == ({16}, {16, 4})


def test_parts_of_an_array_that_was_sent_ahead_are_not_uploaded_again(opencl, monkeypatch):
    whole, uploads, upload = np.arange(2**19, dtype=np.int32), [], opencl.device.upload
    monkeypatch.setattr(opencl.device, "upload", lambda *x: uploads.append(x[2].size) or upload(*x))
    buffer, back = opencl.allocate(400), np.empty(100, np.int32)

    def written(part):
        opencl.write(buffer, part)
        opencl.read(buffer, back)
        return back.tolist() == part.tolist()

    with opencl.sent_ahead([whole]):
        assert written(whole[-100:])
    whole += 1
    assert written(whole[-100:])
    assert uploads == [whole.size, 100]
