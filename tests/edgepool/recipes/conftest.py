"""Small text models."""

import pytest

from edgepool.jobs.flow import run_to_memory
from edgepool.jobs.local import LocalEngine
from edgepool.jobs.model import JobModel
from edgepool.options import JobOptions
from tests.support.text import TOKENIZER, VECTORS, write_json


@pytest.fixture
def text_model(model):
    """Looks up each token's vector as `tokens`, and then runs the nodes. Keywords are saved in
    tokenizer.json.
    """

    def text_model(
        nodes=(("Identity", ["tokens"], "y"),),
        inputs=("input_ids", "attention_mask"),
        dims=("n", "length"),
        outputs=("y",),
        constants=None,
        **saved,
    ):
        write_json("tokenizer.json", TOKENIZER | saved)
        nodes = [("Gather", ["t", "input_ids"], "tokens"), *nodes]
        constants = {"t": VECTORS, "last": -1, **(constants or {})}
        return model(dict.fromkeys(inputs, ("int64", dims)), nodes, outputs, constants)

    return text_model


@pytest.fixture
def encoder(text_model):
    return text_model()


@pytest.fixture
def results():
    """The only output of a job on texts, or on two lists of them."""

    def results(model, *columns, **options):
        loaded = JobModel(model, JobOptions.of(**{"backends": "reference", **options}))
        inputs = {str(place): column for place, column in enumerate(columns)}
        (output,) = run_to_memory(LocalEngine(loaded.options), loaded, inputs).values()
        return output

    return results
