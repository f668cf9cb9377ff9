"""Placement, routing and batch sizes, which are pure functions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import edgepool
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.runtime.survey import SurveyedNode, survey_assuming
from edgepool.scheduler.planning.fleet import Need, Needs, Slot
from edgepool.scheduler.planning.placement import place
from edgepool.scheduler.planning.routing import route, unmet
from edgepool.scheduler.planning.task_size import sizing
from edgepool.worker.board.sensors import vitals
from edgepool.worker.settings import ListedDevice, WorkerSettings, plan_slots

MB = 2**20
ALL = ("neon", "opencl", "reference")


def cpu(id, speed=1e10, memory=1000 * MB, **more):
    return Slot(id, id, "cpu", {"neon": speed, "reference": 1e8}, memory, **more)


def gpu(id, speed=1e10, memory=1000 * MB, **more):
    return Slot(id, id, "gpu0", {"opencl": speed}, memory, **more)


def chain(widths, softmax_after=None):
    graph = edgepool.Graph()
    x = graph.input("x", (1, widths[0]))
    for index, shape in enumerate(itertools.pairwise(widths)):
        x = graph.fully_connected(x, np.ones(shape, np.float32))
        x = graph.softmax(x) if index == softmax_after else x
    graph.output("y", x)
    return graph.build()


def placed(graph, slots, refusers=(), allowed=ALL):
    """`refusers` are backends whose validation is taken to turn down Softmax."""

    class Refusing(SurveyedNode):
        def refusal(self, backend):
            return "no" if backend in refusers and self.node.kind == "Softmax" else None

    survey = survey_assuming(graph, {})
    nodes = tuple(Refusing(f.node, f.ops, f.weights) for f in survey.nodes)
    return place(graph, replace(survey, nodes=nodes), allowed, "auto", slots)[1]


def routed(stages, slots):
    return route(Needs([stage.need for stage in stages]), slots)


def test_a_small_model_runs_whole_on_every_slot():
    slots = [cpu("a"), gpu("b")]
    assert routed(placed(chain([64] * 4), slots), slots) == {"a": {0}, "b": {0}}


def test_one_refused_workload_does_not_keep_the_rest_off_a_backend():
    slots = [cpu("a", link=1e9), gpu("b", speed=5e10, link=1e9)]
    stages = placed(chain([2048] * 5, softmax_after=1), slots, ["opencl"])
    assert [stage.need.nodes for stage in stages] == [2, 1, 2]
    assert routed(stages, slots) == {"a": {0, 1, 2}, "b": {0, 2}}


def test_no_cut_is_made_where_the_transfer_costs_more_than_it_gains():
    slots = [cpu("a", link=1e6), gpu("b", speed=5e10, link=1e6)]
    stages = placed(chain([2048] * 5, softmax_after=1), slots, ["opencl"])
    assert routed(stages, slots) == {"a": {0}, "b": set()}


@pytest.mark.parametrize("refusers", [["neon"], ["neon", "opencl"]])
def test_reference_runs_only_what_no_live_backend_takes(refusers):
    slots = [cpu("a")]
    stages = placed(chain([8] * 5, softmax_after=1), slots, refusers)
    assert [stage.need.backend_on(slots[0]) for stage in stages] == ["neon", "reference", "neon"]


def test_reference_stands_by_until_nothing_else_is_left():
    needs = Needs([Need(ALL)])
    slow = Slot("slow", "slow", "cpu", {"reference": 1e8}, MB)
    assert route(needs, [gpu("b"), slow]) == {"b": {0}, "slow": set()}
    assert route(needs, [slow]) == {"slow": {0}}


def test_a_large_model_is_cut_where_tensors_are_small_and_each_stage_stays_put():
    graph = chain([1024, 1024, 1024, 32, 1024, 1024, 1024])
    slots = [cpu(name, memory=10 * MB) for name in "abcd"]
    stages = placed(graph, slots)
    assert [stage.bytes_out for stage in stages] == [32 * 4, 1024 * 4]
    routes = routed(stages, slots)
    assert sorted(map(sorted, routes.values())) == [[0], [0], [1], [1]]
    after = routed(stages, [*slots, cpu("new", memory=10 * MB)])
    assert {name: after[name] for name in routes} == routes
    assert routed(stages, slots[:1]) == {"a": {0, 1}}


def test_a_workload_too_large_for_every_worker_is_named():
    slots = [cpu("a", memory=2 * MB)]
    stages = placed(chain([64, 1024, 1024, 64]), slots)
    problem = unmet(Needs([stage.need for stage in stages]), slots)
    assert "Stage 1 cannot be cut further and needs 4.0 MB" in problem
    assert "--memory" in problem


def test_batches_follow_time_memory_and_the_end_of_the_job():
    slots = [cpu("a")]
    stages = placed(chain([1024, 1024]), slots)
    sizes = sizing(stages, slots, 4096, 4096, 4096, None)
    assert sizes.rows(10**6, 1, pace=0.01) == 32
    assert sizes.rows(10**6, 1, pace=10) == 1
    assert sizes.rows(40, 2, pace=0.01) < 8
    assert sizes.rows(10**6, 1, pace=1e-9) * 4096 <= 8 * MB
    tight = sizing(stages, [cpu("a", memory=5 * MB)], 4096, 4096, 4096, None)
    assert 2 * 4096 * tight.rows(10**6, 1, pace=1e-9) <= MB
    assert sizes.window(4, free_bytes=3 * MB) * 4096 <= MB


def test_slow_cores_and_each_gpu_get_a_slot_of_their_own():
    devices = [ListedDevice(0, "Mali", True, 10**10), ListedDevice(1, "PoCL", False, 10**10)]
    worker = WorkerSettings("rk3588", 900 * MB)
    plans = plan_slots(worker, range(8), [4, 5, 6, 7], devices)
    assert [(p.kind, p.cores, p.threads, p.device, p.memory) for p in plans] == [
        ("cpu", (4, 5, 6, 7), 4, None, 300 * MB),
        ("little", (0, 1, 2, 3), 4, None, 300 * MB),
        ("gpu0", (), 4, 0, 300 * MB),
    ]
    assert [p.kind for p in plan_slots(worker, [0], [0], devices[1:])] == ["cpu"]
    named = replace(worker, backends=("opencl",))
    assert [p.device for p in plan_slots(named, [0], [0], devices[1:])] == [1]


@pytest.mark.parametrize(
    ("budget", "threads", "left"), [(8192, 16, 8192 - 16 * 40), (640, 8, 320), (500, 6, 500)]
)
def test_the_processes_that_decode_for_a_gpu_count_in_its_budget(budget, threads, left):
    worker = WorkerSettings("w", budget * 2**20, backends=("opencl",))
    (plan,) = plan_slots(worker, range(16), range(16), [ListedDevice(0, "GPU", True, 2**40)])
    assert (plan.threads, plan.memory) == (threads, left * 2**20)


@pytest.mark.parametrize(("flags", "throttled"), [("50005", True), ("50000", False)])
def test_a_raspberry_pis_temperature_and_throttling_are_read(tmp_path, flags, throttled):
    assert (vitals(tmp_path)["temperature"], vitals(tmp_path)["throttled"]) == (None, None)
    for name, text in {
        "class/thermal/thermal_zone0/temp": "81500",
        "devices/platform/soc/soc:firmware/get_throttled": flags,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert (vitals(tmp_path)["temperature"], vitals(tmp_path)["throttled"]) == (81.5, throttled)


def test_a_slot_is_as_fast_as_it_measured_for_the_stages_precisions():
    graph = chain([64] * 4)
    gains = {"speed_ups": {"neon": {"int8": 4, "float16": 2}}}
    slots = [cpu("new", board=gains), cpu("old")]
    quantised = narrowed_graph(graph, Scheme(tuple(node.id for node in graph.nodes)))
    for own, least, most in (graph, 1, 1), (replace(graph, float16=True), 2, 2), (quantised, 2, 4):
        needs = Needs([stage.need for stage in placed(own, slots)])
        (need,) = Needs.from_json(needs.to_json()).stages
        assert least * 1e10 <= need.speed_on(slots[0]) <= most * 1e10
        assert need.speed_on(slots[1]) == pytest.approx(1e10)
