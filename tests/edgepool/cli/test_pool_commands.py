"""`plan`, `doctor` and `warm`."""

import json

import pytest

from edgepool.worker.board.doctor import missing_gpu
from tests.support.cluster import command, doubling_model


def test_plan_says_what_it_assumed_and_lists_workloads_and_stages(tmp_path):
    model = doubling_model(tmp_path / "m.onnx")
    assert "assumed" in command("plan", model).stdout
    options = ["--shape", "script=2x5", "--split", "workload", "--backends", "opencl", "--json"]
    plan = json.loads(command("plan", model, *options).stdout)
    assert (plan["assumed"], plan["inputs"]) == ({}, {"script": [2, 5]})
    assert [(w["kind"], w["backend"], w["refused"]) for w in plan["workloads"]] == [
        ("ElementwiseBinary", "opencl", {})
    ] * 2
    assert [stage["workloads"] for stage in plan["stages"]] == [
        [w["id"]] for w in plan["workloads"]
    ]


def test_plan_explains_each_choice_on_a_pool(pair):
    shown = pair.command("plan", pair.model, "--require", "camera").stdout
    assert "b/cpu runs it on reference" in shown
    assert "a/cpu does not: it lacks the tag camera" in shown
    assert "cannot run the model" in pair.command("plan", pair.model, "--backends", "neon").stdout


def test_doctor_checks_the_board_and_the_link(pair):
    findings = json.loads(pair.command("doctor", "--json").stdout)
    checks = {finding["check"]: finding for finding in findings}
    assert {"versions", "cpu", "opencl", "memory", "cache", "link"} <= set(checks)
    assert "passes its self-test" in checks["cpu"]["detail"]
    assert "MB/s" in checks["link"]["detail"]
    assert all((finding["state"] == "ok") == (finding["mend"] is None) for finding in findings)


def test_doctor_gives_the_mend_for_a_wrong_password(pair):
    shown = command("doctor", "--pool", pair.url.replace("//:", "//:x"), code=1).stdout
    assert "refuses the password" in shown
    assert "Use the whole URL" in shown


def test_a_mali_without_its_opencl_driver_is_recognised(tmp_path):
    assert "CPU alone" in missing_gpu(tmp_path).detail
    (tmp_path / "mali0").touch()
    assert "libmali" in missing_gpu(tmp_path).mend


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_after_warm_no_model_compiles_anything(tmp_path, data):
    env = {"EDGEPOOL_CACHE": str(tmp_path)}
    assert "Compiling" in command("warm", env=env).stderr
    models = sorted((data / "corpus" / "models").iterdir())
    assert "Compiling" not in command("warm", *models, env=env).stderr
