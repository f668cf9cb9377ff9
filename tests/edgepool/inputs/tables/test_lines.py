"""Lines of text keep their numbers, and no line is held past the limit."""

import json
import tracemalloc
from pathlib import Path

import pytest

from edgepool.inputs.tables.lines import JsonLines
from edgepool.inputs.tables.opening import Tables
from edgepool.inputs.text_files import MAX_LINE_CHARACTERS
from edgepool.inputs.texts import texts_in_tables
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions


def texts(name, **options):
    chosen = JobOptions.of(**options)
    chunks = texts_in_tables(Tables([Path(name)], chosen), chosen)
    return [chunk.faults.get(i, x) for chunk in chunks for i, x in enumerate(chunk.entries)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"a\rb\nc\r\nd", ["a\rb", "c", "d"]), (b"a\rb\r", ["a", "b"]), (b"a\r\nb\r\n", ["a", "b"])],
)
def test_a_carriage_return_ends_a_line_only_where_no_line_feed_does(content, expected):
    Path("a.txt").write_bytes(content)
    assert texts("a.txt") == expected


def test_the_header_option_settles_a_lone_column_of_text():
    Path("a.csv").write_text("red\nblue\n")
    assert texts("a.csv", header=True) == ["blue"]
    assert texts("a.csv", header=False) == ["red", "blue"]


def test_units_totals_and_a_second_header_are_no_texts():
    Path("a.csv").write_text("k,t,n\n,,kg\n1,red,2\nk,t,n\n2,blue,3\nTotal,,5\n")
    units, red, header, blue, totals = texts("a.csv", column="t")
    assert (red, blue) == ("red", "blue")
    assert "units" in units
    assert "header" in header
    assert "totals" in totals


def test_a_later_row_that_holds_the_columns_name_is_in_doubt():
    Path("a.csv").write_text("1,red\n2,text\n3,blue\n")
    with pytest.raises(InputError, match="--no-header"):
        texts("a.csv", column="text")
    assert texts("a.csv", column="2", header=False) == ["red", "text", "blue"]


def test_bare_commas_in_text_do_not_pass_for_row_names():
    Path("a.csv").write_text("k,t\n1,red, blue\n2,green, red\n")
    with pytest.raises(InputError, match="has 2 names"):
        texts("a.csv", column="t")


def with_long_line(name, line, size=4 * MAX_LINE_CHARACTERS):
    """The long line is a hole in the file, so it takes no room."""
    with open(name, "wb") as file:
        file.write(line * 300)
        file.seek(size)
        file.write(b"\n" + line)


@pytest.mark.parametrize(("name", "line"), [("a.txt", b"red\n"), ("a.jsonl", b'{"t": "red"}\n')])
def test_too_long_a_line_is_one_error_row(name, line):
    with_long_line(name, line)
    tracemalloc.start()
    *before, long, last = texts(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [*before, last] == ["red"] * 301
    assert f"The limit is {MAX_LINE_CHARACTERS}" in long
    assert peak < 4 * MAX_LINE_CHARACTERS


@pytest.mark.parametrize(("name", "line"), [("a.csv", b"a,b\n"), ("a.jsonl", b'{"a": "red"}\n')])
def test_a_line_of_two_gigabytes_is_refused(name, line):
    with_long_line(name, line, 2**31)
    with pytest.raises(InputError, match="has a line of more than"):
        texts(name, column="a")


def test_too_many_cells_are_refused():
    Path("a.csv").write_text("a" + ",b" * 2**20)
    with pytest.raises(InputError, match="cells, and the limit"):
        texts("a.csv", column="a")


def test_a_line_of_millions_of_lists_is_one_error_row():
    Path("a.jsonl").write_text('{"t": "red"}\n{"t": [' + "[]," * 2**21 + "1]}\n")
    assert texts("a.jsonl") == ["red", "Line 2 has more than 2,097,152 brackets."]


def test_long_lists_of_numbers_are_held_as_arrays():
    values = [n % 1000 / 8 for n in range(180_000)]
    Path("a.jsonl").write_text((json.dumps({"x": values}) + "\n") * 2)
    tracemalloc.start()
    (cells,) = JsonLines(Path("a.jsonl"), ()).read([0])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert [cell.tolist() for cell in cells.columns[0]] == [values] * 2
    assert held < 2 * 10 * len(values)


def test_long_lines_give_what_short_ones_do(run, identity, lines):
    cells = [[[1, 2.5]], [[1, None]], [[1, "2"]], [[1], [2, 3]], [[3, 4]]]
    outputs = []
    for name, padding in ("short", ""), ("long", " " * 2**20):
        text = "".join(f'{{"x": {json.dumps(cell)}{padding}}}\n' for cell in cells)
        Path(f"{name}.jsonl").write_text(text)
        run(identity(2), f"{name}.jsonl", "--keep=x", "-o", out := f"{name}.out.jsonl", expect=3)
        outputs.append((lines(out), lines(f"{out}.errors.jsonl")))
    assert outputs[0] == outputs[1]
    assert [line["outputs"]["y"] for line in outputs[1][0]] == [[1, 2.5], [1, 2], [3, 4]]


def test_a_long_line_keeps_large_integers_whole(run, identity, lines):
    rows = [json.dumps({"x": cell}).ljust(2**21) for cell in ([2**60 + 1, 1.0], [1, 2.5])]
    Path("a.jsonl").write_text("\n".join(rows))
    run(identity(2, dtype="int64"), "a.jsonl", "-o", "out.jsonl", expect=3)
    assert [line["outputs"]["y"] for line in lines("out.jsonl")] == [[2**60 + 1, 1]]
    assert "holds [1.0, 2.5], not a whole number" in lines("out.jsonl.errors.jsonl")[0]["error"]


def test_a_gap_in_a_list_does_not_shorten_its_column(read):
    rows = '{"name": "x", "v": [null, 2, 3]}\n{"name": "y", "v": [4, 5, 6]}\n'
    assert read(rows, name="a.jsonl", expect=3) == {1: [4, 5, 6]}


@pytest.mark.parametrize("key", ["[7, 12]", "[" * 40 + "7" + "]" * 40], ids=["flat", "deep"])
def test_a_list_in_a_long_line_keeps_its_text_as_an_id(run, identity, lines, key):
    Path("a.jsonl").write_text(f'{{"key": {key}, "x": [1, 2]}}'.ljust(2**21))
    run(identity(2), "a.jsonl", "--column=x", "--id-column=key", "-o", "out.jsonl")
    assert [line["id"] for line in lines("out.jsonl")] == [key]


def test_a_huge_file_of_labels_is_refused_unread(refusal, identity):
    with_long_line("labels.txt", b"cat\n", 2**30)
    Path("a.csv").write_text("1,2\n")
    assert "128 MiB" in refusal(identity(2), "a.csv", "--top-k=1", "--labels=labels.txt")
