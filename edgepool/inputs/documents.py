"""Files of text as rows: one document a file, with its path as the id."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgepool.inputs.listing import is_many
from edgepool.inputs.photos import as_id
from edgepool.inputs.source import NoRows
from edgepool.inputs.text_files import NOT_UTF8, is_utf8, open_text
from edgepool.inputs.texts import MAX_TEXT_CHARACTERS, Texts
from edgepool.inputs.walking import split_pattern, walk
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions

SUFFIXES = (".txt", ".md", ".markdown")


def are_documents(paths: Sequence[Path], options: JobOptions) -> bool:
    """A file that is named by itself has a text on each line, unless it is to be cut up."""
    are_whole = options.chunk and all(path.suffix.lower() in SUFFIXES for path in paths)
    return any(map(is_many, paths)) or bool(are_whole and not options.column)


class Documents:
    """`skipped` are the other files among them."""

    def __init__(self, paths: Sequence[Path], options: JobOptions) -> None:
        if options.column or options.id_column or options.keep or options.drop:
            raise InputError("Documents have no columns. For a table, name its file.")
        for path in itertools.filterfalse(is_many, paths):
            if path.suffix.lower() not in SUFFIXES:
                raise InputError(f"A job takes one kind of input, but {path} is no document.")
        found = [file for path in paths for file in _files(path, has_others=len(paths) > 1)]
        self.skipped = [id for id, path in found if not path.lower().endswith(SUFFIXES)]
        wanted = (file for file in found if file[1].lower().endswith(SUFFIXES))
        self._files = list(itertools.islice(wanted, options.limit))
        if not self._files:
            raise NoRows(f"There are no rows in {paths[0]}: no .txt or .md file.")

    def __iter__(self) -> Iterator[Texts]:
        for id, path in self._files:
            try:
                yield Texts([_read(Path(path))], {}, [id])
            except InputError as error:
                yield Texts([""], {0: str(error)}, [id])


def _files(path: Path, has_others: bool) -> list[tuple[str, str]]:
    """Ids and paths. Beside other inputs, an id is the whole path, so that no two are the same."""
    found = sorted(walk(*split_pattern(path))) if is_many(path) else [(path.name, str(path))]
    return [(as_id(os.path.normpath(whole) if has_others else id), whole) for id, whole in found]


def _read(path: Path) -> str:
    if not path.is_file():
        raise InputError("It is not a file that can be read.")
    with open_text(path) as file:
        text = file.read(MAX_TEXT_CHARACTERS + 1)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The document is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    if not is_utf8(text):
        raise InputError(f"The document {NOT_UTF8}")
    return text
