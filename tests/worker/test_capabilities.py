"""Boards of other releases, and boards without a decoder, get only the jobs that they can run."""

import json
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest

import edgepool
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.ops import layers, wire
from edgepool.ops.graph.frozen import Node
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.framing import Framing
from edgepool.options import JobOptions
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.submission import submit
from edgepool.scheduler.errors import NoWorker
from edgepool.scheduler.planning import vocabulary
from edgepool.scheduler.planning.fleet import Abilities, Need, Needs, Slot
from edgepool.scheduler.planning.routing import unmet
from edgepool.scheduler.planning.vocabulary import known_here, needed_by
from tests.support.cluster import script, wait_for

STEP = """
from dataclasses import dataclass
from edgepool.ops import wire

@wire.travels
@dataclass(frozen=True)
class Negate:
    needs = ("made_up_codec",)

    def apply(self, batch):
        import made_up_codec

        return batch.with_columns({name: -x for name, x in batch.columns.items()})
"""


@wire.travels
@dataclass(frozen=True)
class Negate:
    """The client's side of a step that only the workers with `STEP` know."""

    needs: ClassVar = ("made_up_codec",)


def test_words_are_read_off_what_is_packed():
    def words(layer, inputs=("x",)):
        return needed_by([Node("n", layer, inputs, ("y",))]).words

    assert words(layers.Convolution(activation=layers.Activation("ReLu")), ("x", "w")) == set()
    assert words(layers.Softmax(), ("x", "another")) == {"Softmax/2"}
    assert {"RmsNormalization", "RmsNormalization.eps"} <= words(layers.RmsNormalization())
    decode = Decode("x", Framing(8, 8, "cutout"))
    assert "Framing.resize=cutout" in (plain := needed_by([decode]).words)
    assert needed_by([replace(decode, to_srgb=True)]).words - plain == {"Decode.to_srgb"}
    assert known_here().covers(needed_by([decode, Negate()], has_children=True))


def test_a_new_function_in_a_table_is_a_new_word(monkeypatch):
    monkeypatch.setattr(vocabulary, "_FIRST_WORDS", frozenset())
    assert "Activation.function=ReLu" in needed_by([layers.Activation("ReLu")]).words


def test_abilities_are_stored_as_tags_under_the_keys_of_the_first_release():
    abilities = Abilities(frozenset({"Decode.to_srgb"}), frozenset({"av"}))
    needs = Needs([Need(["neon"], nodes=3)], ["camera"], [], abilities)
    slot = Slot("s", "w", "cpu", {"neon": 1}, 1, ["camera"], abilities=abilities)
    assert (Needs.from_json(needs.to_json()), Slot.from_json(slot.to_json())) == (needs, slot)
    stored, record = json.loads(needs.to_json()), json.loads(slot.to_json())
    assert list(stored) == ["stages", "tags", "barred"]
    assert " ".join(sorted(stored["stages"][0])) == "backends spare tensors weights work workloads"
    assert " ".join(record) == "id worker kind speeds memory tags link threads device board"
    assert stored["tags"] == record["tags"]
    assert len(stored["tags"]) == 3
    without = replace(slot, abilities=replace(abilities, modules=frozenset()))
    assert "pip install '.[video]'" in unmet(needs, [without])


def test_a_job_goes_only_to_boards_that_know_its_step_and_load_its_library(cluster):
    def environment(name, codec):
        (folder := cluster.folder / name).mkdir()
        (folder / "sitecustomize.py").write_text(STEP)
        (folder / "made_up_codec.py").write_text(codec)
        return {"PYTHONPATH": f"{folder}:{edgepool.__path__[0]}/.."}

    def negated(rows, **options):
        loaded = JobModel(cluster.model, JobOptions.of(batch_size=1, **options))
        pipeline, source, _ = open_inputs(loaded, {"script": rows})
        pipeline = replace(pipeline, after=(*pipeline.after, Negate()))
        request = JobRequest(pipeline, source, loaded.options)
        return cluster.pool.job(submit(cluster.pool.link, request, None))

    rows = script(8)
    cluster.worker("older")
    with pytest.raises(NoWorker, match="older does not know Negate, so upgrade"):
        negated(rows)
    cluster.worker("bare", env=environment("bare", "raise ImportError('a library is missing')"))
    with pytest.raises(NoWorker, match=r"bare lacks the library .*pip install made_up_codec"):
        negated(rows)
    job = negated(rows, wait=True)
    cluster.worker("able", env=environment("able", ""))
    np.testing.assert_array_equal(job.result(60)["y"], -(2 * rows + 1))
    assert list(job.status()["workers"]) == ["able"]
    decoders = {w["name"]: "made_up_codec" in w["decoders"] for w in cluster.pool.workers()}
    assert decoders == {"able": True, "bare": False, "older": False}
    assert all(worker["tags"] == [] for worker in cluster.pool.workers())
    cluster.submit(script(60, seconds=0.02), batch_size=1)
    wait_for(lambda: cluster.ran("older") and cluster.ran("bare"))
