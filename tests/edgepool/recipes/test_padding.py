"""Padding changes no result."""

import numpy as np
import pytest

from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.ops.graph.frozen import Port
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions
from edgepool.recipes.padding import Padding
from edgepool.recipes.tokenizer import Encoded
from tests.support.text import LAST_PLACE, MASKED_SUM, VECTORS, padding, tokens, unit, write_json

TEXTS = ["red", "green red blue", "blue green", "red " * 6 + "café"]
ROWS = [VECTORS[tokens(text)] for text in TEXTS]
MEAN = [("ReduceMean", ["tokens"], "y", {"axes": [1], "keepdims": 0})]
PAD_SIDES = [{}, {"padding": padding(8)}, {"padding": padding(8, "Left")}]


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("saved", PAD_SIDES)
def test_a_model_that_reads_its_last_place_gets_none(text_model, results, saved):
    close(results(text_model(LAST_PLACE, **saved), TEXTS), [row[-1] for row in ROWS])


@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
def test_nor_does_one_that_heeds_no_mask(text_model, results, inputs):
    close(results(text_model(MEAN, inputs), TEXTS), [row.mean(axis=0) for row in ROWS])


def test_one_that_heeds_its_mask_shares_lengths(text_model, results):
    path = text_model(MASKED_SUM, padding=padding(128))
    close(results(path, TEXTS), [row.sum(axis=0) for row in ROWS])
    source = open_inputs(JobModel(path, JobOptions()), {"text": TEXTS}).source
    chunks = source.chunks(None)
    assert [c.columns["input_ids"].shape for c in chunks if len(c)] == [(1, 8), (1, 4), (2, 2)]


@pytest.mark.parametrize("side", ["Left", "Right"])
def test_a_pooling_model_with_no_mask_gets_its_tokenizers_padding(text_model, results, side):
    nodes = [("Identity", ["input_ids"], "ids"), ("Gather", ["ids", "ends"], "y", {"axis": 1})]
    saved = padding(4, side, id=7)
    path = text_model(nodes, ["input_ids"], constants={"ends": [0, -4, -1]}, padding=saved)
    expected = {"Left": [7, 7, 3], "Right": [4, 4, 7]}[side]
    assert results(path, TEXTS[2:]).tolist() == [expected, [2, 2, 5]]


@pytest.mark.parametrize("saved", PAD_SIDES)
@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
@pytest.mark.parametrize("dims", [["n", "length"], [1, 8], [3, 8], [8]])
def test_embeddings_are_of_real_tokens(text_model, results, dims, inputs, saved):
    path = text_model(inputs=inputs, dims=dims, **saved)
    close(results(path, TEXTS, embed="mean"), [unit(row.mean(axis=0)) for row in ROWS])
    close(results(path, TEXTS, embed="cls"), [unit(row[0]) for row in ROWS])
    close(results(path, TEXTS, embed="last"), [unit(row[-1]) for row in ROWS])


@pytest.mark.parametrize("config", [{}, {"padding_side": "left"}])
def test_a_fixed_length_that_is_read_at_its_end_is_padded_on_the_left(text_model, results, config):
    write_json("tokenizer_config.json", config)
    close(results(text_model(LAST_PLACE, dims=[1, 8]), TEXTS), [row[-1] for row in ROWS])


@pytest.mark.parametrize(
    ("name", "config"),
    [("config.json", {"pad_token_id": 7}), ("tokenizer_config.json", {"pad_token": ";"})],
)
def test_a_fixed_length_is_filled_with_the_models_own_token(text_model, results, name, config):
    write_json(name, config)
    path = text_model(MEAN, ["input_ids"], dims=[1, 8])
    close(results(path, ["red"]), [(VECTORS[2] + 7 * VECTORS[7]) / 8])


def test_rare_lengths_join_their_neighbours_and_common_ones_lose_their_padding():
    ports = [Port(name, "int64") for name in ("input_ids", "attention_mask", "position_ids")]
    padding = Padding(ports, first_position=2, id=1, buckets=True)
    texts = {12: [11], 10: [9, 10], 8: [8] * 5, 6: [5], 4: [3] * 9, 2: [2] * 6}
    rows, chunks = [], []
    for length, counts in texts.items():
        own = [Encoded(list(range(5, 5 + count)), [0] * count) for count in counts]
        chunks.append(Batch(len(rows) + np.arange(len(own)), padding.columns(own, length)))
        rows += own
    failed = Batch(np.arange(0), {}, {99: "no tokens"})
    *joined, last = padding.joined(iter([*chunks, failed]), spare_tokens=4)
    assert last.failures == failed.failures
    assert [chunk.columns["input_ids"].shape for chunk in joined] == [
        (3, 11),
        (6, 8),
        (9, 3),
        (6, 2),
    ]
    assert sorted(Batch.join(joined).rows) == list(range(len(rows)))
    for chunk in joined:
        length = chunk.columns["input_ids"].shape[1]
        wanted = padding.columns([rows[row] for row in chunk.rows], length)
        np.testing.assert_equal(dict(chunk.columns), wanted)
