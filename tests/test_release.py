"""The package as users get it: installed outside the checkout, and used as the README says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

CHECKOUT = Path(__file__).parents[1]
EXTRAS = "edgepool[hub,text]"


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


def test_the_dependencies_have_wheels_for_arm(wheel):
    """glibc 2.36 is that of Debian 12 and its Raspberry Pi OS."""
    command = ["uv", "pip", "compile", "-", "--only-binary", ":all:", "--python-version", "3.11"]
    platform = "--python-platform", "aarch64-manylinux_2_36"
    assert "numba==" in shell(*command, *platform, input=f"{EXTRAS} @ {wheel.as_uri()}")


def test_the_manuals_graph_example():
    names = {"np": np, "edgepool": __import__("edgepool")}
    exec(examples("docs/python.md", "Graph", "python"), names)
    found = names["edgepool"].Session(names["graph"]).run({"x": np.ones((2, 3, 32, 32))})
    assert found["channel"].shape == (2, 16, 16)


def test_links_in_the_manual_lead_somewhere():
    for page in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    ("words", "offered"), [("edgepool ru", "run"), ("edgepool run --top", "--top-k")]
)
def test_shell_completion(words, offered):
    asking = {
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
        "_EDGEPOOL_COMPLETE": "complete_bash",
    }
    assert shell(sys.executable, "-m", "edgepool", env={**os.environ, **asking}).split() == [
        offered
    ]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "edgepool", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(numpy|redis|celery|onnx|numba)$", imported, re.MULTILINE)


def test_the_demo_uses_both_workers():
    printed = shell(sys.executable, "examples/demo/sort_by_topic.py")
    assert int(re.search(r"(\d+) of 240 sentences", printed)[1]) > 200
    assert sorted(re.findall(r"ran \d+ tasks on (\w+)", printed)) == ["neon", "opencl"]
