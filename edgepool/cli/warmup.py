"""Fills the cache before a job needs it."""

import sys
from collections.abc import Sequence

import numpy as np

from edgepool.graph import as_graph
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.neon.catalogue import all_kernels
from edgepool.ops.neon.jit.library import allow_compilers, compile_missing
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.runtime.registry import present
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.session import Session

_ROWS = 8


def warm_up(models: Sequence[str]) -> None:
    """The CPU's kernels serve any model. A GPU's are built for each shape, so they need models.

    Each model runs on zeros, which also leaves its graph and packed weights in the cache.
    """
    backends = [name for name in present() if name != "reference"]
    for graph in map(as_graph, models):
        for backend in backends:
            _run(graph, [backend, "reference"])
    if "neon" in backends:
        allow_compilers(sys.maxsize)
        compile_missing(all_kernels(instruction_set()))


def _run(graph: FrozenGraph, backends: Sequence[str]) -> None:
    session = Session(graph, backends)
    tensors = survey_assuming(graph, {}).tensors
    inputs = {p.name: np.zeros(tensors[p.name].shape, tensors[p.name].dtype) for p in graph.inputs}
    session.run(inputs)
    if all(x.shape[:1] == (1,) for x in inputs.values()):
        session.map({name: x.repeat(_ROWS, axis=0) for name, x in inputs.items()})
