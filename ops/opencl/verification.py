"""Holds each kernel against the reference before it is trusted, since drivers do miscompile.

A verdict is on a variant's programs, so it serves every op that shares them. It is kept until the
driver or edgepool's code changes.
"""

import logging
from collections.abc import Sequence

import numpy as np

from edgepool.ops.cache import RELEASE, read_entry, write_entry
from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import BuildError
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen.launch import Hardware, Variant
from edgepool.ops.opencl.codegen.source import source
from edgepool.ops.opencl.memory import DeviceBackend
from edgepool.ops.opencl.samples import randomised, shrunk
from edgepool.ops.opencl.workload import OpenCLWorkload, create
from edgepool.ops.opencl.workloads import variants

_log = logging.getLogger("edgepool")
_PASSED, _FAILED = b"passed", b"failed"
_TOLERANCE = 2e-3
"""Far above rounding, and far below the errors of a wrong kernel."""
_FLOAT16_TOLERANCE = 2e-2
_ENOUGH_RESULTS, _MOST_ROUNDS = 256, 8
_ROUNDED_ACROSS = 0.005
"""The share of an elementwise chain's results that rounding may carry across a jump, as Floor's."""


class Verifier:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, ...], bytes] = {}
        self._warned: set[str] = set()

    def first_right(
        self, backend: DeviceBackend, op: p.Op, found: Sequence[Variant]
    ) -> OpenCLWorkload:
        """The first variant that builds, fits the device and agrees with the reference."""
        device, unbuilt = backend.device, set()
        failure = device.failure(f"is out of memory: no kernel for {op.id} fits its limits.")
        for variant in found:
            try:
                workload = create(backend, op, variant)
            except BuildError as error:
                failure = error
                unbuilt.add(str(error))
                continue
            if workload and self.is_right(backend, op, variant):
                for reason in unbuilt - self._warned:
                    _log.warning("%s Another variant is used.", reason)
                self._warned |= unbuilt
                return workload
            if workload:
                failure = device.failure(
                    f"answers wrongly: every {op.kind} kernel that it builds for {op.id} "
                    "differs from the reference. Update its driver."
                )
        raise failure

    def is_right(self, backend: DeviceBackend, op: p.Op, variant: Variant) -> bool:
        """Whether a variant that is known to fit the device agrees with the reference."""
        programs = _programs(variant)
        if programs not in self._verdicts:
            name = backend.programs.entry_name("verdicts", "\0".join([RELEASE, *programs]))
            if (verdict := read_entry(name)) is None:
                verdict = _PASSED if _passes(backend, op, variant) else _FAILED
                write_entry(name, verdict)
            if verdict != _PASSED:
                _log.warning("The driver miscompiles %s (%s).", op.kind, variant.name)
            self._verdicts[programs] = verdict
        return self._verdicts[programs] == _PASSED


def agree(actual: Array, expected: Array, outliers: float = 0) -> bool:
    """Whether two results differ by no more than rounding, but for a share of `outliers`."""
    if expected.dtype.kind == "f":
        tolerance = _FLOAT16_TOLERANCE if actual.dtype == np.float16 else _TOLERANCE
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        floor = 1e-6 + tolerance * (np.median(sizes) if sizes.size else 0)
        same = np.isclose(actual, expected, tolerance, floor, equal_nan=True)
    else:
        same = actual == expected
    return bool(np.count_nonzero(~same) <= outliers * same.size)


def expected_result(op: p.Op, inputs: Sequence[Array]) -> Array:
    """The reference's result. It never sees attention fused, so that is spelt out here."""
    if not isinstance(op.primitive, p.Attention):
        return evaluate(op, inputs)
    q, k, v, mask = (x.astype(np.float64) for x in inputs)
    with np.errstate(invalid="ignore"):
        scores = op.primitive.scale * (q @ k) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return np.asarray((np.nan_to_num(weights) if op.primitive.clears_nan else weights) @ v)


def device_result(
    backend: DeviceBackend, op: p.Op, variant: Variant, flats: Sequence[Array]
) -> Array:
    """Runs a variant on each input's storage. What it fails to write is left as a huge number."""
    workload = create(backend, op, variant)
    assert workload is not None
    result = np.full(op.output.storage.nbytes, 0x7B, np.uint8).view(op.output.dtype)
    output = backend.holding(result)
    pairs = zip(op.inputs, flats, strict=True)
    inputs = [None if x.is_constant else backend.holding(flat) for x, flat in pairs]
    workload.bind(inputs, output, backend.holding(np.full(variant.scratch_bytes, 0xFF, np.uint8)))
    workload.launch()
    backend.read(output, result)
    return op.output.over(result)


def counterpart(variant: Variant, op: p.Op, hardware: Hardware) -> Variant | None:
    """The variant of another op that has the same name and programs, if there is one."""
    named = (other for other in variants(op, hardware) if other.name == variant.name)
    return next((other for other in named if _programs(other) == _programs(variant)), None)


def _passes(backend: DeviceBackend, op: p.Op, variant: Variant) -> bool:
    hardware = backend.hardware
    small = shrunk(op, lambda half: counterpart(variant, half, hardware) is not None)
    random, actual, expected = np.random.default_rng(0), [], []
    for _ in range(min(ceil_div(_ENOUGH_RESULTS, small.output.size), _MOST_ROUNDS)):
        sample, flats = randomised(small, random)
        same = counterpart(variant, sample, hardware)
        assert same is not None, "No program depends on the values of constants."
        actual.append(device_result(backend, sample, same, flats))
        inputs = [x.over(flat) for x, flat in zip(sample.inputs, flats, strict=True)]
        expected.append(expected_result(sample, inputs))
    outliers = _ROUNDED_ACROSS if isinstance(op.primitive, p.Elementwise) else 0
    return agree(np.stack(actual), np.stack(expected), outliers)


def _programs(variant: Variant) -> tuple[str, ...]:
    return tuple(map(source, variant.launches))
