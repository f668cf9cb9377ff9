"""Models with no batch axis."""

import numpy as np
import pytest

import edgepool

ROWS = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)


def energy(dims):
    graph = edgepool.Graph()
    x = graph.reshape(graph.input("wave", dims), [1, 6])
    graph.output("y", graph.reduce(graph.activation(x, "Square"), "Sum", [1]))
    return graph


@pytest.mark.parametrize("dims", [[6], [None], [2, 3]])
def test_a_row_fills_an_input_of_its_own_rank(backend, dims):
    rows = ROWS.reshape(5, *dims) if len(dims) > 1 else ROWS
    found = edgepool.Session(energy(dims), [backend, "reference"]).map({"wave": rows})["y"]
    np.testing.assert_allclose(found.reshape(5), (ROWS**2).sum(axis=1), rtol=1e-5)


def test_one_row_is_not_taken_for_many():
    with pytest.raises(edgepool.Error, match="no batch axis"):
        edgepool.Session(energy([6]), "reference").map({"wave": ROWS[0]})
