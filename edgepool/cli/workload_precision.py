"""The arithmetic that each workload of a model has, for `plan`."""

from collections.abc import Iterable

from edgepool.ops.compiler.primitives import IntegerConvolution, Op
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.specialise import specialise
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.runtime.survey import Survey


def precisions(graph: FrozenGraph, survey: Survey, backend: str) -> dict[str, str]:
    """By node. float16 is as on a device of that backend which has it."""
    narrow: dict[str, str] = {}
    if graph.float16:
        plan = specialise(graph, {p.name: survey.tensors[p.name] for p in graph.inputs}).plan
        ops = Backends(1)[backend].fuse_in_float16(plan, graph.float32_nodes).ops
        narrow = {id: _of([op for op in ops if op.id == id]) for id in {op.id for op in ops}}
    found: dict[str, str] = {}
    for surveyed in survey.nodes:
        node = surveyed.node
        sources = (found.get(graph.makers.get(name, "")) for name in node.inputs)
        source = next(filter(None, sources), None)
        info = survey.tensors.get(node.outputs[0])
        own = _of(surveyed.ops) if surveyed.ops else _named(info.dtype.name if info else "float32")
        if own == "float32" and narrow:  # A node that has no op of its own is part of the last.
            own = "float16" if narrow.get(node.id, source) == "float16" else own
        found[node.id] = own
    return found


def _of(ops: Iterable[Op]) -> str:
    """That of the op which does the most work."""
    op = max(ops, key=lambda op: op.multiplications)
    return "int8" if isinstance(op.primitive, IntegerConvolution) else _named(op.output.dtype.name)


def _named(dtype: str) -> str:
    return dtype.replace("uint8", "int8")
