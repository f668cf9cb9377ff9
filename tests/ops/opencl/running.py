"""Runs each variant of a case on the device, and holds it against the reference.

As a program, `python -m tests.ops.opencl.running first|all CASE...` does so for Oclgrind to watch.
"""

import sys

import numpy as np

from edgepool.ops.opencl.backend import OpenCLBackend
from edgepool.ops.opencl.codegen.source import source
from edgepool.ops.opencl.verification import device_result, expected_result
from edgepool.ops.opencl.workloads import variants
from tests.ops.opencl.cases import CASES, HARDWARE, values


def distinct_variants(op, devices, most=None):
    found = {}
    for device in devices:
        for variant in variants(op, HARDWARE[device])[:most]:
            key = tuple((source(launch), launch.items, launch.group) for launch in variant.launches)
            found.setdefault(key, variant)
    return list(found.values())


def random_inputs(op, specials=()):
    """The elements of each input's storage, with the given values scattered in the first."""
    random = np.random.default_rng(1)
    flats = [
        x.storage.constant if x.is_constant else values(x.storage.size, x.dtype, random)
        for x in op.inputs
    ]
    if flats[0].dtype.kind == "f" and not op.inputs[0].is_constant:
        flats[0][random.choice(flats[0].size, len(specials), replace=False)] = specials
    return flats


def check(backend, op, variant, specials=()):
    flats = random_inputs(op, specials)
    expected = expected_result(op, [x.over(flat) for x, flat in zip(op.inputs, flats, strict=True)])
    actual = device_result(backend, op, variant, flats)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5 * scale, err_msg=variant.name)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=variant.name)


def main(which, *names):
    backend = OpenCLBackend()
    print(backend.device.info.name)
    for name in names:
        op = CASES[name]
        devices = ["desktop", "mali"] if which == "first" else HARDWARE
        for variant in distinct_variants(op, devices, 1 if which == "first" else None):
            check(backend, op, variant, [np.inf] * ("winograd" in variant.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
