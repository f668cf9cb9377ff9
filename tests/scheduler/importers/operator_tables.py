"""Writes the table in docs/operators.md from what the importers register."""

import re
from pathlib import Path

from onnx import defs

from edgepool.scheduler.importers.onnx import functions, operators, scope  # noqa: F401
from edgepool.scheduler.importers.tflite import model, subgraph  # noqa: F401

PAGE = Path(__file__).parents[3] / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- make operator-tables -->\n).*?(?=<!-- end -->)", re.DOTALL)
_BODIES_THAT_CANNOT_RUN = {"Bernoulli", "SequenceMap"}
"""These need random numbers, or sequences at run time."""


def table():
    standard = [schema for schema in defs.get_all_schemas() if not schema.domain]
    others = {schema.name for schema in standard} - set(scope.OPERATORS)
    expanded = {
        s.name for s in standard if functions.has_body(s)
    } & others - _BODIES_THAT_CANNOT_RUN
    prefix, ml = "com.microsoft.", "ai.onnx.ml."
    rows = {
        "ONNX": [name for name in scope.OPERATORS if not name.startswith((prefix, ml))],
        "ONNX, from their function bodies": expanded,
        "ONNX, `com.microsoft`": [n.removeprefix(prefix) for n in scope.OPERATORS if prefix in n],
        "ONNX, `ai.onnx.ml`": [n.removeprefix(ml) for n in scope.OPERATORS if ml in n],
        "ONNX, retired or at earlier opsets, as in ONNX Runtime": scope.NONSTANDARD,
        "ONNX, refused": others - expanded,
        "TFLite": [name for name in subgraph.OPERATORS if name.isupper()],
        "TFLite, custom": [name for name in subgraph.OPERATORS if not name.isupper()],
    }
    lines = [f"| {k} | {len(names)} | {', '.join(sorted(names))} |\n" for k, names in rows.items()]
    return "| Set | Count | Operators |\n|---|--:|---|\n" + "".join(lines)


def page():
    text, count = _TABLE.subn(table(), PAGE.read_text())
    assert count == 1, f"{PAGE} has lost the markers around its table"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
