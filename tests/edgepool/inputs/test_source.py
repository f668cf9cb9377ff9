import numpy as np

from edgepool.inputs.spool import Parsed, SpooledSource
from edgepool.ops.rows.batch import Batch


def test_only_a_fixed_size_cuts_a_regrouped_chunk_that_would_fit_a_batch():
    groups = np.split(np.arange(27), [5, 11, 13, 24])
    source = SpooledSource(Parsed(Batch(rows, {"x": rows})) for rows in groups)
    source.regroup = lambda chunks: chunks
    assert [len(batch) for batch in source.batches(8)] == [8, 8, 8, 3]
    batches = list(source.batches(lambda: 8))
    assert [len(batch) for batch in batches] == [5, 8, 8, 6]
    assert Batch.join(batches).rows.tolist() == list(range(27))
