"""Each kind of result is judged by what would change for its user."""

import numpy as np
import pytest

from edgepool.jobs.precision.measures import measure_for
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.decode import PLACE
from edgepool.ops.rows.masks import FindClasses
from edgepool.ops.rows.objects import FindObjects
from edgepool.ops.rows.top_k import BestClasses
from tests.support.draws import RANDOM

GRAPH = FrozenGraph((), (Port("y"),), (), {})


def judged(exact, other, step=None, embeds=False):
    place = np.tile(np.float32([[64, 64], [1, 1], [0, 0], [64, 64]]), (len(exact), 1, 1))
    batches = (Batch(np.arange(len(x)), {"y": x, PLACE: place}) for x in (exact, other))
    return measure_for(GRAPH, [step] if step else [], embeds)(*batches)


def test_a_small_sample_foretells_how_many_rows_change_class():
    scores, step = RANDOM.gumbel(size=(4000, 100)), BestClasses("y", 1)
    for noise, is_kept in (0.02, True), (0.12, False):
        noisy = scores + RANDOM.normal(0, noise, scores.shape)
        assert (judged(scores, noisy, step).agreement > 0.965) == is_kept
        for start in range(0, 640, 64):
            rows = slice(start, start + 64)
            assert (judged(scores[rows], noisy[rows], step).strain <= 1) == is_kept
    assert judged(scores, scores + 5, step).strain == pytest.approx(0, abs=1e-9)


def test_boxes_may_cross_the_threshold_but_not_move_or_change_class():
    step = FindObjects("chosen", ("y",), 3, 0.25, 0.45)
    boxes = np.tile(np.float32([[8, 8, 28, 28, 0.26, 1]]), (20, 1, 1))
    weaker = judged(boxes, boxes - np.float32([0, 0, 0, 0, 0.02, 0]), step)
    assert (weaker.agreement, weaker.strain < 1) == (1, True)
    for change in [9, 0, 9, 0, 0, 0], [0, 0, 0, 0, 0, 1]:
        changed = judged(boxes, boxes + np.float32(change), step)
        assert (changed.agreement, changed.strain > 1) == (0, True)


def test_a_wide_background_does_not_hide_a_lost_object():
    chances = np.zeros((4, 32, 32), np.float32)
    chances[:, :3, :3] = 0.9
    step = FindClasses("y", "chance", 2)
    assert judged(chances, chances * 0.7, step).strain == 0
    lost = judged(chances, chances * 0.5, step)
    assert lost.agreement > 0.99
    assert lost.strain > 1


def test_one_bad_embedding_is_not_averaged_away():
    vectors = RANDOM.normal(size=(64, 32))
    other = vectors * 3
    assert judged(vectors, other, embeds=True).agreement == pytest.approx(1)
    other[0] += RANDOM.normal(0, 1.5, 32)
    verdict = judged(vectors, other, embeds=True)
    assert verdict.agreement > 0.995
    assert verdict.strain > 1


def test_a_small_field_is_not_hidden_by_a_large_one():
    exact = np.random.default_rng(0).uniform(0, 1, (64, 1, 2)) * [1e5, 1]
    assert judged(exact, exact * 1.005).strain < 1 < judged(exact, exact * [1, 0.5]).strain
