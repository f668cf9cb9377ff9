"""Rows that give many records."""

from dataclasses import replace

import numpy as np
import pytest

import edgepool
from edgepool.jobs.local import open_stages
from edgepool.ops import wire
from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.children import flattened
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.runtime.survey import survey_assuming

TABLE = np.arange(300, dtype=np.float32)


class Counting:
    """A parent n has the children 0 to n - 1. A negative one breaks off after its first."""

    def children(self, parent):
        for i in range(abs(parent["n"])):
            yield {"i": np.array([[i]])}
            if parent["n"] < 0:
                raise RowError("It broke off.")


@pytest.mark.parametrize(("split", "stages"), [("auto", 1), ("workload", 2)])
def test_children_stay_with_their_parent_through_every_stage(split, stages):
    graph = edgepool.Graph()
    graph.output(
        "y", graph.activation(graph.gather(TABLE, graph.input("i", [1], "int64")), "Square")
    )
    built = graph.build()
    runners = open_stages(built, survey_assuming(built, {}), ["reference"], split, Backends())
    runners[0].stage = replace(runners[0].stage, splitter=Counting())
    batch = Batch(np.arange(10, 16), {"n": np.array([3, 0, 150, -5, 301, 1])}, {9: "Earlier."})
    for runner in runners:
        batch = wire.unpack(wire.pack(runner.run(batch)))
    assert len(runners) == stages
    assert (batch.rows.tolist(), sorted(batch.failures)) == ([10, 11, 12, 15], [9, 13, 14])
    flat = flattened(batch, ["y"])
    assert flat.rows.tolist() == [10] * 3 + [12] * 150 + [15]
    assert np.ravel(flat.columns["y"]).tolist() == [i * i for n in (3, 150, 1) for i in range(n)]
