from pathlib import Path

import pytest


@pytest.fixture
def read(run, identity, lines):
    """The rows by id, as the model got them."""

    def read(content, *options, name="table.csv", expect=0, row=(3,), dtype="float32"):
        if content is not None:
            Path(name).write_bytes(content.encode(errors="surrogateescape"))
        path = identity(*row, dtype=dtype)
        run(path, name, *options, "-o", "out.jsonl", "--overwrite", expect=expect)
        return {line["id"]: line["outputs"]["y"] for line in lines("out.jsonl")}

    return read
