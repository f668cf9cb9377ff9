"""Limits, positions, case and prefixes, as a model's publisher states them."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.text import truncation, write_json

IDS = [("Identity", ["input_ids"], "y")]
POSITIONS = {
    "nodes": [("Gather", ["places", "position_ids"], "y")],
    "inputs": ["input_ids", "position_ids"],
}
ROBERTA = {"model_type": "xlm-roberta", "pad_token_id": 1, "max_position_embeddings": 22}


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 5),
        ({"tokenizer_config": {"model_max_length": 30}}, 30),
        ({"tokenizer_config": {"model_max_length": 10**30}, "config": {"n_positions": 24}}, 24),
        ({"tokenizer_config": {"model_max_length": 30}, "config": ROBERTA}, 20),
        ({"config": ROBERTA | {"model_type": "bert"}}, 22),
        ({"sentence_bert_config": {"max_seq_length": 3}, "config": ROBERTA}, 3),
        ({"sentence_bert_config": {"max_seq_length": 22}, "config": ROBERTA}, 20),
        ({"sentence_bert_config": {"max_seq_length": 30}, "config": {"n_positions": 24}}, 30),
    ],
)
def test_the_limit(text_model, results, files, limit):
    for name, config in files.items():
        write_json(f"{name}.json", config)
    assert results(text_model(IDS, truncation=truncation(5)), ["red " * 40]).shape == (1, limit)


def test_a_long_context_is_no_burden_to_short_texts(text_model, results):
    write_json("config.json", {"max_position_embeddings": 2**20})
    attention = [("Einsum", ["tokens", "tokens"], "y", {"equation": "nav,nbv->nab"})]
    assert results(text_model(attention), ["red blue"]).shape == (1, 2, 2)


@pytest.mark.parametrize(
    ("config", "rows", "first"),
    [(ROBERTA, 22, 2), ({"model_type": "bert"}, 66, 0), ({}, 66, 2), ({}, 64, 0)],
)
def test_positions_start_and_end_where_the_models_do(
    text_model, results, refusal, config, rows, first
):
    write_json("config.json", config)
    places = {"places": np.arange(rows, dtype=np.float32)[:, np.newaxis]}
    path = text_model(**POSITIONS, constants=places, truncation=truncation(5))
    assert results(path, ["red " * 99]).ravel().tolist() == list(range(first, rows))
    Path("a.txt").write_text("red")
    assert f"at most {rows - first} " in refusal(path, "a.txt", f"--max-tokens={rows - first + 1}")


def test_case(text_model, results):
    path = text_model(IDS)
    assert results(path, ["Red CAFÉ"]).tolist() == [[1, 1]]
    write_json("sentence_bert_config.json", {"do_lower_case": True})
    assert results(path, ["Red"], ["CAFÉ"]).tolist() == [[2, 5]]


def test_a_prefix(text_model, results):
    path = text_model(IDS)
    assert results(path, ["red"], ["green"], prefix="blue ; ").tolist() == [[4, 7, 2, 3]]
    prompts = {"prompts": {"query": "green "}, "default_prompt_name": "query"}
    write_json("config_sentence_transformers.json", prompts)
    assert results(path, ["red"]).tolist() == [[3, 2]]
    assert results(path, ["red"], prefix="").tolist() == [[2]]
