"""Streams a CSV file's columns, a block of lines at a time."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from edgepool.inputs.tables.csv_blocks import even_block
from edgepool.inputs.tables.csv_layout import csv_layout
from edgepool.inputs.tables.csv_syntax import (
    UnclosedQuote,
    extent,
    records,
    unspaced,
    with_sound_quotes,
)
from edgepool.inputs.tables.table import Cells, Table
from edgepool.inputs.tables.totals import TOTALS, labelled_lines
from edgepool.inputs.text_files import MAX_LINE_CHARACTERS, bounded_line, open_text
from edgepool.ops.errors import InputError

_BLOCK_CHARACTERS = 2**18
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 200, 2**19


class CsvTable(Table):
    def __init__(
        self, path: Path, wanted: Sequence[str], values: int | None, header: bool | None
    ) -> None:
        self.path, self._is_text = path, values == 0
        lines: list[str] = []
        with open_text(path) as file:
            while len(lines) < _SAMPLED_LINES and (line := self._line(file)):
                lines.append(line)
                if len(lines) > 2 and sum(map(len, lines)) > _SAMPLED_CHARACTERS:
                    break
        self._layout = csv_layout(path, lines, wanted, values, header)
        self.delimiter = self._layout.delimiter
        super().__init__(path, self._layout.names)

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        layout = self._layout
        with open_text(self.path) as file:
            before = sum(bool(self._line(file)) for _ in range(layout.preamble))
            text = self._block(file, before)
            while text:
                following = self._block(file, after := before + text.count("\n"))
                totals = {}
                if self.may_have_totals:
                    is_first, is_last = before == layout.preamble, not following.strip()
                    totals = labelled_lines(text, layout.delimiter, is_first, is_last)
                has_header = layout.header_line and layout.header_line in text
                cells, width = None, len(self.names)
                if not (totals or has_header or before < layout.units_line):
                    cells = even_block(text, layout.delimiter, width, places, reals, self.optional)
                if (cells := cells or self._uneven(text, places, before, totals)).length:
                    yield cells
                text, before = following, after

    def _line(self, file: TextIO) -> str:
        mend = "Put one row on each line, or save arrays as .npy."
        return bounded_line(file, self.path, MAX_LINE_CHARACTERS, mend)

    def _block(self, file: TextIO, before: int) -> str:
        """Whole rows, which follow `before` lines."""
        layout, line = self._layout, functools.partial(self._line, file)
        text = file.read(_BLOCK_CHARACTERS) + line()
        if layout.is_spaced:
            text = unspaced(text, layout.delimiter)
        try:
            return with_sound_quotes(text, layout.delimiter, len(self.names), line)
        except UnclosedQuote as quote:
            raise InputError(
                f"{self.path} has a quotation mark on line {before + quote.line + 1} that is not "
                "closed, so its later rows cannot be told apart. Close or double the mark."
            ) from None

    def _uneven(
        self, text: str, places: Sequence[int], before: int, totals: Mapping[int, bool]
    ) -> Cells:
        """Goes row by row. `totals` are the lines in the block that are labelled so."""
        layout, width = self._layout, len(self.names)
        rows: list[list[str]] = []
        faults, labelled = {}, set()
        for start, _, row in records(text, layout.delimiter):
            line = f"Line {before + start + 1}"
            if width == 1 and extent(row) > 1:  # A lone column needs no quotes.
                row = [layout.delimiter.join(row)]
            elif width > 1 and row == [""]:
                continue
            elif len(row) < width or extent(row) > width:
                faults[len(rows)] = (
                    f"{line} has {len(row)} cells, and the table has {width} columns."
                )
                row += [""] * width
            elif layout.header_line and [x.strip() for x in row[:width]] == layout.names:
                faults[len(rows)] = f"{line} repeats the header."
            elif before + start + 1 == layout.units_line:
                faults[len(rows)] = f"{line} holds units, and no text."
            elif totals.get(start) and not (self._is_text and row[places[0]].strip()):
                faults[len(rows)] = TOTALS
            if start in totals:
                labelled.add(len(rows))
            rows.append(row)
        return Cells([[row[place] for row in rows] for place in places], faults, labelled)
