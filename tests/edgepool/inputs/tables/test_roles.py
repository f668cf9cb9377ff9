"""Ids and row labels are never fed to a model."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.mark.parametrize("name", ["id", "ID", "user_id", "PassengerId", "index", "No.", "id_user"])
@pytest.mark.parametrize("width", [3, "n"])
def test_a_column_named_as_ids_is_refused(read, refusal, identity, name, width):
    Path("table.csv").write_text(f"{name},a,b\n17,1.5,2\n4,3,4.5\n")
    assert "--id-column" in refusal(identity(width), "table.csv")
    assert read(None, f"--column={name},a,b")[0] == [17, 1.5, 2]


@pytest.mark.parametrize(("last", "width"), [("", 3), ("5%", 3), ("1.5", "n")])
def test_a_counter_does_not_stand_in_for_a_column(refusal, identity, last, width):
    rows = "".join(f"{7000 + n},1.5,2.5,{last}\n" for n in range(30))
    Path("table.csv").write_text("station,heat,wind,rain\n" + rows)
    assert "'station'" in refusal(identity(width), "table.csv")


def test_a_counter_does_not_fill_out_a_table_that_is_a_column_short(read, refusal, identity):
    rows = "".join(f"{7000 + n},{n % 4}.5,2.5\n" for n in range(30))
    Path("table.csv").write_text("station,heat,wind\n" + rows)
    assert "'station'" in refusal(identity(3), "table.csv")
    assert read(None, "--column=station,heat,wind")[1] == [7001, 1.5, 2.5]


def test_a_grid_is_no_counter(read):
    assert len(read("x,y,z\n" + "".join(f"{n},{n / 2},1\n" for n in range(30)))) == 30


def test_a_column_that_starts_empty_still_counts(read, refusal, identity):
    Path("table.csv").write_text("s,a,b,c\n" + "7,1.5,2.5,\n" * 30_000 + "7,1.5,2.5,3\n")
    assert "has 4 values" in refusal(identity(3), "table.csv")


@pytest.mark.parametrize("names", [",Unnamed: 0", "Unnamed: 0.1,Unnamed: 0", "...1,"])
def test_an_index_that_was_saved_twice(read, names):
    assert read(f"{names},a,b\n0,0,1.5,2\n", row=("n",)) == {0: [1.5, 2]}


def test_the_index_in_parquet_is_no_feature(read):
    table = pa.table({"a": [1.5], "sample": [17], "__index_level_1__": [3]})
    marked = {"pandas": json.dumps({"index_columns": ["sample", "__index_level_1__"]})}
    pq.write_table(table.replace_schema_metadata(marked), "t.parquet")
    assert read(None, name="t.parquet", row=("n",)) == {0: [1.5]}
    assert read(None, "--id-column=sample", name="t.parquet", row=("n",)) == {17: [1.5]}


def test_codes_that_the_model_needs_are_features(read):
    pairs = read("user_id,item_id\n7,3\n8,1\n", row=(2,), dtype="int64")
    assert pairs == {0: [7, 3], 1: [8, 1]}
    assert read("store_id,sales\n" + "1,2.5\n2,3.5\n" * 3, row=(2,))[5] == [2, 3.5]
