"""Model files to graphs."""

import os
from pathlib import Path

from edgepool.ops.errors import ModelError
from edgepool.ops.graph import Graph
from edgepool.ops.passes import optimise


def load_model(path: str | os.PathLike[str]) -> Graph:
    """Reads a model file and applies the passes."""
    file = Path(path)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {file}: {error.strerror}. Check the path."
        ) from None
    from edgepool.scheduler.importers.onnx.model import read_onnx

    return optimise(read_onnx(content, file))
