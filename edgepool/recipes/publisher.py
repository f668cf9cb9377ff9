"""Reads the JSON files that a model is published with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from edgepool.hub import beside
from edgepool.inputs.text_files import read_json
from edgepool.ops.errors import InputError

T = TypeVar("T")


class Settings:
    """One JSON object. A file that is not there has no keys."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.values = read_json(path) if path else {}
        if not isinstance(self.values, dict):
            raise InputError(f"{path} holds no JSON object. Mend it, or fetch it again.")

    def get(self, key: str, kind: type[T]) -> T | None:
        """A value of another type counts as absent: publishers write null or 1e30 for "none"."""
        value: Any = self.values.get(key)
        return value if type(value) is kind else None


def published(name: str, neighbours: Iterable[str | Path | None]) -> Settings:
    """The file of that name beside the first of `neighbours` that has one."""
    return Settings(next(filter(None, (beside(path, name) for path in neighbours)), None))
