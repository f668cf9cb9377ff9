import csv

import pytest

from edgepool.inputs.tables.csv_table import CsvTable

TEXTS = ["plain", 'a "quote", and a comma', "two\nlines", " spaced ", "", "NA", "007", "ünï"]


@pytest.mark.parametrize(("repeats", "by_pyarrow"), [(1, False), (1500, True)])
def test_only_long_text_is_read_by_pyarrow(monkeypatch, tmp_path, repeats, by_pyarrow):
    import pyarrow.csv

    calls, read = [], pyarrow.csv.read_csv
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *given: calls.append(1) or read(*given))
    with open(path := tmp_path / "texts.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS * repeats)])
    blocks = CsvTable(path, ["text"], 0, None).read([0, 1])
    assert [text for cells in blocks for text in cells.columns[1]] == TEXTS * repeats
    assert bool(calls) == by_pyarrow
