"""Plans a graph for given inputs, on the first backend that takes all of the plan."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import DeviceError, Unsupported
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.specialise import Segment, specialise
from edgepool.ops.runtime.backend import Backend
from edgepool.ops.runtime.registry import Backends, backend_class


class PlanRequest(NamedTuple):
    """An input that is given as an array is a constant. `names` are the backends to try.

    A plan that was made before one of them `failed` is not replayed after.
    """

    inputs: Mapping[str, TensorInfo | Array]
    names: tuple[str, ...]
    failed: tuple[str, ...]


def planned(graph: FrozenGraph, backends: Backends, request: PlanRequest) -> tuple[str, Segment]:
    """The name of the backend, and the segment with that backend's fusions."""
    segment = specialise(graph, request.inputs)
    backend = backends[name := _capable(segment.plan, request.names, backends)]
    if graph.float16 and backend.has_float16:
        plan = backend.fuse_in_float16(segment.plan, set(graph.float32_nodes))
    else:
        plan = backend.fuse(segment.plan)
    return name, replace(segment, plan=plan)


def in_float32(graph: FrozenGraph, backend: Backend, request: PlanRequest) -> Plan:
    return backend.fuse(specialise(graph, request.inputs).plan)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes thousands of objects, which would have Python scan its whole heap often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capable(plan: Plan, names: Sequence[str], backends: Backends) -> str:
    refusals = []
    for name in names:
        validate = backend_class(name).validate
        refused = next(((op.id, why) for op in plan.ops if (why := validate(op))), None)
        if refused is not None:
            refusals.append(f"{name} refuses {refused[0]!r}: {refused[1]}")
        elif backends.works(name):
            return name
    if failures := [why for name, why in backends.failed.items() if name in names]:
        raise DeviceError(f"{failures[0]} Allow another backend too, such as neon.")
    raise Unsupported(f"{'; '.join(refusals)}. Allow another backend, such as reference.")
