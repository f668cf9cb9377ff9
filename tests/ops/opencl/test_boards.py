"""What the drivers of boards need: short launches, and queues without timestamps."""

import numpy as np
import pytest

from edgepool.ops.errors import DeviceError
from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.driver import device, pacing
from tests.ops.opencl.cases import CASES, convolution
from tests.ops.opencl.running import check, distinct_variants


@pytest.mark.parametrize("seconds_a_group", [1e-7, 1e-4, 3e-3])
def test_slices_cover_a_launch_and_stay_far_from_the_reset(seconds_a_group):
    slices = []

    def run(first, count):
        slices.append(range(first, first + count))
        return 2e-4 + count * seconds_a_group

    pace = pacing.measured_pace(20_000, 8, run)
    assert [group for part in slices for group in part] == list(range(20_000))
    longest = max(pace.groups, *map(len, slices)) * seconds_a_group
    assert min(20_000 * seconds_a_group, 0.04) <= longest <= pacing.SUSPECT_SECONDS / 4


@pytest.fixture
def paced(monkeypatch):
    """A backend that cuts every launch into the smallest slices."""
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)
    monkeypatch.setattr(pacing, "_GROUPS_PER_UNIT", 1)
    backend = OpenCLBackend()
    backend.device.is_paced = True
    return backend


@pytest.mark.parametrize("name", ["pointwise convolution", "mean of columns", "join"])
def test_a_kernel_gives_the_same_in_slices(paced, monkeypatch, name):
    """The second launch of a command uses the pace that the first one measured."""
    launch, commands = paced.device.launch, []

    def second_launch(given):
        for command in given:
            command.pace = pacing.Pace(2, 0.0)
        commands.extend(given)
        launch(given)

    (variant,) = distinct_variants(CASES[name], ["desktop"], most=1)
    check(paced, CASES[name], variant)
    monkeypatch.setattr(paced.device, "launch", second_launch)
    check(paced, CASES[name], variant)
    assert max(command.groups for command in commands) > 2


@pytest.mark.parametrize("is_measured", [False, True])
def test_panfrost_is_not_believed_after_a_job_that_may_have_been_reset(
    paced, monkeypatch, is_measured
):
    workload = paced.create(CASES["running sum"])
    source, output = (paced.holding(np.ones(3 * 17 * 2, np.float32)) for _ in range(2))
    workload.bind([source], output)
    monkeypatch.setattr(pacing, "SUSPECT_SECONDS", 0)
    if is_measured:
        workload.execute()  # Other drivers reset nothing.
    paced.device.info = paced.device.info._replace(name="Mali-G52 (Panfrost)")
    with pytest.raises(DeviceError, match="Linux may have reset it"):
        workload.execute()


def test_a_driver_that_refuses_profiling_is_used_and_tuned(entries, monkeypatch):
    monkeypatch.setattr(device, "_PROFILING", 1 << 20)  # No driver takes this property.
    backend, op = OpenCLBackend(), convolution((8, 48, 48, 32), 32, 3, groups=32, pad=1)
    check(backend, op, backend.create(op).variant)
    assert entries("tuning")
