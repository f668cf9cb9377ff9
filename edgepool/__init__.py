"""Batch inference on a pool of Arm edge boards.

Names load when first used, so that the command line starts without NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from edgepool.ops.errors import Error

if TYPE_CHECKING:
    from edgepool.graph import Graph
    from edgepool.job import Job
    from edgepool.jobs.results import Results
    from edgepool.pipeline import Pipeline
    from edgepool.pool import Pool
    from edgepool.session import Session

__all__ = ["Error", "Graph", "Job", "Pipeline", "Pool", "Results", "Session"]
_MODULES = {
    "Graph": "graph",
    "Job": "job",
    "Pipeline": "pipeline",
    "Pool": "pool",
    "Results": "jobs.results",
    "Session": "session",
}


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return importlib.import_module("edgepool.onnx_backend")
    if name not in _MODULES:
        raise AttributeError(f"module 'edgepool' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgepool.{_MODULES[name]}"), name)
