"""Small Parquet files that expand past the limits are refused before they are decoded."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from edgepool.inputs.tables import parquet


def zeros(count):
    return pa.array(np.zeros(count, np.int8))


BOMBS = {
    "rows": lambda: zeros(20_000_000),
    "a list": lambda: pa.ListArray.from_arrays([0] * 100 + [20_000_000], zeros(20_000_000)),
    "a cell": lambda: pa.array(["1"] * 100 + ["1" * 40_000_000]),
    "a dictionary": lambda: pa.DictionaryArray.from_arrays(zeros(3000), ["1" * 1_000_000]),
    "a dictionary in lists": lambda: pa.ListArray.from_arrays(
        [0, 3000], pa.DictionaryArray.from_arrays(zeros(3000), ["1" * 1_000_000])
    ),
}


@pytest.mark.parametrize("by", BOMBS)
def test_a_file_that_expands_is_refused(refusal, identity, by):
    table = pa.table({"x": BOMBS[by]()})
    options = {"row_group_size": 2**26, "store_schema": False, "write_statistics": False}
    pq.write_table(table, "t.parquet", compression="zstd", **options)
    assert "expands to" in refusal(identity(1), "t.parquet")


def test_a_constant_column_is_no_bomb(read):
    pq.write_table(pa.table({"x": zeros(1_000_000), "site": ["north"] * 1_000_000}), "t.parquet")
    assert read(None, "--limit=1", "--id-column=site", name="t.parquet", row=(1,)) == {"north": [0]}


def test_batches_shrink_where_rows_grow_and_lose_none(monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_BYTES", 2**20)
    texts = [f"{n:5}" for n in range(40_000)] + [f"{n % 7:3000}" for n in range(5000)]
    pq.write_table(pa.table({"t": texts}), "t.parquet", row_group_size=5000)
    chunks = [cells.columns[0] for cells in parquet.ParquetTable(Path("t.parquet")).read([0])]
    assert [text for chunk in chunks for text in chunk] == texts
    assert len(chunks[0]) > 10_000
    assert max(sum(map(len, chunk)) for chunk in chunks) <= 2**20
