"""`--embed` gives the vector that the model's publisher defines."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.options import JobOptions
from tests.support.text import MASKED_SUM, VECTORS, tokens, unit, write_json, write_modules

TEXTS = ["red", "green red blue", "blue café"]
ROWS = [VECTORS[tokens(text)] for text in TEXTS]
WEIGHT = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)
BIAS = np.float32([0.5, -1, 2])
POOLED = {
    "cls_token": lambda row: row[0],
    "max_tokens": lambda row: row.max(axis=0),
    "mean_tokens": lambda row: row.mean(axis=0),
    "mean_sqrt_len_tokens": lambda row: row.sum(axis=0) / len(row) ** 0.5,
    "weightedmean_tokens": lambda row: np.average(row, 0, np.arange(len(row)) + 1),
    "lasttoken": lambda row: row[-1],
}


def close(got, expected):
    np.testing.assert_allclose(got, [unit(vector) for vector in expected], atol=1e-5)


def write_dense(activation="Tanh", weight=WEIGHT, **config):
    function = {"activation_function": f"torch.nn.modules.activation.{activation}"}
    write_json("Dense/config.json", function | config)
    save_file({"linear.weight": weight, "linear.bias": BIAS}, "Dense/model.safetensors")


def test_the_models_own_embedding_comes_first(text_model, results):
    nodes = [*MASKED_SUM, ("Neg", ["y"], "sentence_embedding")]
    path = text_model(nodes, outputs=["tokens", "y", "sentence_embedding"])
    write_modules({}, "Dense")
    close(results(path, TEXTS, embed="mean"), [-row.sum(axis=0) for row in ROWS])
    close(results(path, TEXTS, embed="cls", outputs="tokens"), [row[0] for row in ROWS])


@pytest.mark.parametrize("backends", ["reference", "neon"])
@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
def test_every_pooling_mode(text_model, results, inputs, backends):
    write_modules({f"pooling_mode_{flag}": True for flag in reversed(POOLED)})
    expected = [np.concatenate([pool(row) for pool in POOLED.values()]) for row in ROWS]
    close(results(text_model(inputs=inputs), TEXTS, embed="auto", backends=backends), expected)


def test_another_pooling_than_the_publishers_must_be_meant(encoder, results, refusal):
    write_modules({"pooling_mode": "lasttoken"}, "Normalize")
    close(results(encoder, TEXTS, embed="last"), [row[-1] for row in ROWS])
    close(results(encoder, TEXTS, embed="cls", outputs="y"), [row[0] for row in ROWS])
    Path("a.txt").write_text("red")
    assert "pools by last, not by mean" in refusal(encoder, "a.txt", "--embed=mean")


@pytest.mark.parametrize(
    ("name", "function"),
    [("Tanh", np.tanh), ("Identity", np.array), ("SiLU", lambda x: x / (1 + np.exp(-x)))],
)
def test_a_dense_layer(encoder, results, name, function):
    write_modules({"pooling_mode_mean_tokens": True}, "Dense")
    write_dense(name)
    expected = [function(WEIGHT @ row.mean(axis=0) + BIAS) for row in ROWS]
    close(results(encoder, TEXTS, embed="mean"), expected)


def test_a_mask_may_be_of_floats(encoder, model, results):
    inputs = {"input_ids": ("int32", ["n", "l"]), "attention_mask": ("float32", ["n", "l"])}
    path = model(inputs, [("Gather", ["t", "input_ids"], "y")], constants={"t": VECTORS})
    write_modules({"pooling_mode": "max"})
    close(results(path, TEXTS, embed="auto"), [row.max(axis=0) for row in ROWS])


def test_modules_run_in_their_order(encoder, results):
    write_modules({}, "Normalize", "Dropout", "Dense", "LayerNorm", "Normalize")
    write_dense(weight=(weight := WEIGHT.astype(ml_dtypes.bfloat16)))
    Path("LayerNorm").mkdir()
    save_file({"norm.weight": BIAS, "norm.bias": -BIAS}, "LayerNorm/model.safetensors")
    dense = [np.tanh(np.float32(weight) @ unit(row.mean(axis=0)) + BIAS) for row in ROWS]
    expected = [(x - x.mean()) / np.sqrt(x.var() + 1e-5) * BIAS - BIAS for x in dense]
    close(results(encoder, TEXTS, embed="auto"), expected)


def test_an_export_that_stops_after_pooling_gets_its_dense_layer(text_model, results):
    write_modules({}, "Dense")
    write_dense()
    expected = [np.tanh(WEIGHT @ row.sum(axis=0) + BIAS) for row in ROWS]
    close(results(text_model(MASKED_SUM), TEXTS, embed="mean"), expected)


def test_what_is_not_followed_is_refused_by_name(encoder, refusal):
    Path("a.txt").write_text("red")
    job = encoder, "a.txt", "--embed=auto"
    write_modules({}, "LSTM")
    assert "models.LSTM" in refusal(*job)
    write_modules({"pooling_mode": "median"})
    assert "median" in refusal(*job)
    write_modules({"include_prompt": False})
    assert "include_prompt" in refusal(*job, "--prefix=blue ")
    write_modules({}, "Dense")
    assert "Dense/config.json" in refusal(*job)
    write_dense("Mish")
    assert "Mish" in refusal(*job)
    write_dense(use_residual=True)
    assert "use_residual" in refusal(*job)
    Path("Dense/config.json").write_text("{}")
    Path("Dense/model.safetensors").write_text("version https://git-lfs")
    assert "Dense/model.safetensors" in refusal(*job)
    write_json("modules.json", {"path": ""})
    assert "not a list of modules" in refusal(*job)


def test_modules_are_in_the_digest_if_they_change_results(encoder):
    def digest():
        loaded = JobModel(encoder, JobOptions.of(embed="auto"))
        return loaded.digest(open_inputs(loaded, {"text": TEXTS}).pipeline)

    digests = {digest()}
    write_modules({}, "Normalize")
    assert digest() in digests
    write_modules({"pooling_mode": "cls"})
    digests.add(digest())
    write_modules({}, "Dense")
    for dense in [("Tanh", WEIGHT), ("ReLU", WEIGHT), ("ReLU", -WEIGHT)]:
        write_dense(*dense)
        digests.add(digest())
    assert len(digests) == 5


@pytest.mark.parametrize("folder", ["0_Transformer", "0_Transformer/onnx"])
def test_a_model_in_its_modules_folder(encoder, results, folder):
    write_modules({"pooling_mode": "lasttoken"})
    Path(folder).mkdir(parents=True)
    moved = Path(encoder).rename(f"{folder}/model.onnx")
    close(results(str(moved), TEXTS, embed="auto"), [row[-1] for row in ROWS])
