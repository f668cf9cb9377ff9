"""The files in deploy/. `make check-deploy` runs their other validators."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import command

ROOT = Path(__file__).parents[2]
PLAYBOOK = Path(os.environ.get("ANSIBLE_PLAYBOOK", ROOT / "build/deploy/bin/ansible-playbook"))


def copy_project(folder):
    shutil.copytree(ROOT / "edgepool", folder / "edgepool")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


@pytest.mark.parametrize("role", ["broker", "worker"])
def test_the_units_and_compose_use_options_that_exist(role):
    unit = (ROOT / f"deploy/edgepool-{role}.service").read_text().replace("\\\n", "")
    lines = [
        re.search(r"^ExecStart=.*", unit, re.MULTILINE)[0],
        re.search(rf"command: \[{role},.*", (ROOT / "deploy/compose.yml").read_text())[0],
    ]
    known = set(re.findall(r"--[\w-]+", command(role, "--help").stdout))
    for line in lines:
        assert set() < set(re.findall(r"--[\w-]+", line)) <= known


@pytest.mark.slow
def test_the_playbook_installs_a_wheel_on_this_machine(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("an overlay of the root file system needs root")
    copy_project(tmp_path)
    subprocess.run(["uv", "build", "--wheel", "--quiet"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    (scratch := tmp_path / "scratch").mkdir()
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    script = Path(__file__).with_name("deploy_here.sh")
    done = subprocess.run(
        [*apart, script, scratch, wheel, PLAYBOOK], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert re.search(r"changed=0 .*failed=0", done.stdout.partition("Again:")[2])
    assert "The worker drained." in done.stdout


@pytest.mark.slow
def test_the_manuals_install_command_works_with_the_systems_python(tmp_path):
    line = re.search(r"^sudo apt update.*", (ROOT / "docs/fleet.md").read_text(), re.MULTILINE)[0]
    steps = [step for step in line.split(" && ") if not step.startswith("sudo apt")]
    copy_project(tmp_path)
    script = " && ".join([*steps, "cd /", "edgepool doctor"]).replace("~", str(tmp_path))
    fresh = {**os.environ, "PATH": "/usr/bin:/bin", "PYTHONPATH": ""}
    subprocess.run(["bash", "-c", script], cwd=tmp_path, env=fresh, check=True)
