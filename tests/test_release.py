"""The package as users get it: installed outside the checkout, and used as the README says."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from PIL import Image

CHECKOUT = Path(__file__).parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
OPTIONAL = [needed for extra in PROJECT["optional-dependencies"].values() for needed in extra]
EXTRAS = f"edgepool[{','.join(PROJECT['optional-dependencies'])}]"
NEIGHBOURS = "transformers", "sentence-transformers", "ultralytics", "pandas"
TEXT_JOB = """
import transformers, pandas, numpy as np, edgepool
from huggingface_hub import hf_hub_download

name = "Xenova/all-MiniLM-L6-v2"
table = pandas.DataFrame({"text": ["The cat sleeps.", "Interest rates rose again, by a lot."]})
found = edgepool.Pipeline(f"hf://{name}/onnx/model.onnx", embed="mean", column="text")(table)
session = edgepool.Session(hf_hub_download(name, "onnx/model.onnx"))
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
for text, vector in zip(table["text"], found.to_pandas()["embedding"], strict=True):
    (states,) = session.run(dict(tokenizer([text], return_tensors="np"))).values()
    mean = states[0].mean(axis=0)
    np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
"""


def shell(*command, cwd=CHECKOUT, **options):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def examples(page, heading, language):
    section = (CHECKOUT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return "".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    for name in shell("git", "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if name and os.path.lexists(CHECKOUT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, folder / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        shell("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shell("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, cwd=repository)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_readme_runs_from_an_installed_package(
    source, wheel, repository, benchmark_model, tmp_path
):
    url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
    (tmp_path / "locked.txt").write_text(
        shell("uv", "export", "--frozen", "--no-hashes", "--no-emit-project")
    )
    shell("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    shell(
        "uv", "pip", "install", "-p", "venv", "-c", "locked.txt", f"{EXTRAS} @ {url}", cwd=tmp_path
    )
    (tmp_path / "mobilenet_v2.onnx").symlink_to(benchmark_model("mobilenet_v2"))
    (tmp_path / "reviews.csv").write_text("stars,text\n5,Works well.\n1,It broke.\n")
    (tmp_path / "photos").mkdir()
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (300, 260), colour).save(tmp_path / "photos" / f"{colour}.jpg")
    environment = {
        **os.environ,
        "PATH": f"{tmp_path / 'venv/bin'}:{os.environ['PATH']}",
        "PYTHONPATH": "",
    }
    here = {"cwd": tmp_path, "env": environment}

    assert "rows a second" in shell("sh", "-ec", examples("README.md", "Run", "sh"), **here)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["id"] for row in rows] == ["blue.jpg", "green.jpg", "red.jpg"]
    vectors = pq.read_table(tmp_path / "vectors.parquet")["embedding"].to_pylist()
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], 1e-5)
    printed = shell("python", "-c", examples("README.md", "Run", "python"), **here)
    assert re.findall(r"\d+", printed) == [str(top["index"]) for row in rows for top in row["top"]]
    assert str(tmp_path) in shell("python", "-c", "import edgepool.ops as o; print(o)", **here)


@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_the_dependencies_have_wheels_for_arm(resolution):
    """glibc 2.36 is that of Debian 12 and its Raspberry Pi OS."""
    command = ["uv", "pip", "compile", "pyproject.toml", "--all-extras", "--resolution", resolution]
    board = "--python-version", "3.11", "--python-platform", "aarch64-manylinux_2_36"
    chosen = shell(*command, *board, "--only-binary", ":all:")
    assert "numba==" in chosen
    if resolution == "lowest-direct":  # So each bound is a release that `make test-oldest` runs.
        versions = dict(re.findall(r"^(\S+)==(\S+)", chosen, re.MULTILINE))
        for needed in map(Requirement, [*PROJECT["dependencies"], *OPTIONAL]):
            (bound,) = (Version(rule.version) for rule in needed.specifier if rule.operator == ">=")
            assert Version(versions[canonicalize_name(needed.name)]) == bound, needed.name


@pytest.mark.slow
def test_a_text_job_beside_the_newest_neighbours(wheel, tmp_path):
    """All four are resolved with edgepool. The two that need PyTorch are not installed."""
    resolve = "uv", "pip", "compile", "-", "--python", sys.executable
    alone = shell(*resolve, input="\n".join(NEIGHBOURS), cwd=tmp_path).splitlines()
    newest = [line for line in alone if line.partition("==")[0] in NEIGHBOURS]
    assert len(newest) == len(NEIGHBOURS)
    ours = f"{EXTRAS} @ {wheel.as_uri()}"
    together = shell(*resolve, input="\n".join([*newest, ours]), cwd=tmp_path)
    (tmp_path / "together.txt").write_text(together)
    shell("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    install = "uv", "pip", "install", "-p", "venv", "-c", "together.txt"
    shell(*install, ours, "transformers>=5", "pandas", cwd=tmp_path)
    shell(tmp_path / "venv/bin/python", "-I", "-c", TEXT_JOB, cwd=tmp_path)


def test_the_manuals_graph_example():
    names = {"np": np, "edgepool": __import__("edgepool")}
    exec(examples("docs/python.md", "Graph", "python"), names)
    found = names["edgepool"].Session(names["graph"]).run({"x": np.ones((2, 3, 32, 32))})
    assert found["channel"].shape == (2, 16, 16)


def test_links_in_the_manual_lead_somewhere():
    for page in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "edgepool", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(numpy|redis|celery|onnx|numba)$", imported, re.MULTILINE)


def test_the_demo_uses_both_workers():
    printed = shell(sys.executable, "examples/demo/sort_by_topic.py")
    assert int(re.search(r"(\d+) of 240 sentences", printed)[1]) > 200
    assert sorted(re.findall(r"ran \d+ tasks on (\w+)", printed)) == ["neon", "opencl"]
