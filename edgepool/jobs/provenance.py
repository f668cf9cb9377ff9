"""A digest of what the user gave for a job, besides its rows.

Saved rows carry it. It is made from files and options, and not from the graph that they become, so
that a release with other passes still recognises the job.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edgepool.hub import beside, external_files, model_file
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import RowStep
from edgepool.ops.stamps import file_digest
from edgepool.ops.wire import pack
from edgepool.options import JobOptions
from edgepool.recipes.configs import CONFIG_NAMES


def provenance(
    model: str,
    options: JobOptions,
    constants: Mapping[str, Array],
    is_for_photos: bool,
    revisions: Sequence[str],
) -> str:
    """Options that were not given are left out, so that a later release may add more.

    `revisions` name the ways in which this job's results differ from those that 0.1.0 saved.
    """
    declared = options.declared()
    chosen = {name: value for name, value in options.given().items() if declared[name].in_digest}
    if revisions:
        chosen["revisions"] = sorted(revisions)
    configs = [
        beside(model, name) for name in CONFIG_NAMES if is_for_photos and not options.preprocess
    ]
    if options.preprocess and os.path.isfile(options.preprocess):
        configs.append(Path(chosen.pop("preprocess")))
    path = model_file(model)
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True, default=int).encode())
    external = (path.parent / name for name in external_files(path))
    for file in filter(os.path.isfile, [path, *filter(None, configs), *external]):
        digest.update(file_digest(file))
    return _with_arrays(digest.digest(), constants)


def graph_provenance(graph: FrozenGraph, steps: Sequence[RowStep]) -> str:
    """For a model that was built in Python, whose job saves no rows."""
    return _with_arrays(pack((graph.nodes, graph.outputs, steps)), graph.constants)


def _with_arrays(start: bytes, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(start)
    for name in sorted(arrays):
        digest.update(json.dumps([name, arrays[name].dtype.name, arrays[name].shape]).encode())
        digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
