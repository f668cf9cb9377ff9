"""Kinds of file from public bug reports. Each gives its right values, or names why it cannot."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

CASES = sorted((Path(__file__).parent / "cases" / "files").iterdir())
REFUSED = {"column_starts_empty": "--column", "numeric_header": "--no-header"}
"""The cases that are in doubt, and what the message must name."""
WITH_ERROR_ROWS = ("first_row_has_gaps", "late_json_key")


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_file_as_people_save_it(run, refusal, folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    case = json.loads(Path("case.json").read_text())
    if folder.name in REFUSED:
        assert case["may_refuse"]
        assert REFUSED[folder.name] in refusal(*case["arguments"])
        return
    code = 3 if folder.name in WITH_ERROR_ROWS else 0
    run(*case["arguments"], "-o", "out.npz", backends="neon,reference", expect=code)
    found = np.load("out.npz")
    for name, expected in np.load("expected.npz").items():
        np.testing.assert_allclose(found[name], expected, atol=case["tolerance"], rtol=0)
