"""Which products go back to float32."""

from edgepool.jobs.precision.trimming import trimmed
from edgepool.ops import layers
from edgepool.ops.graph.frozen import Node
from edgepool.ops.quantiser.structure import Structure

IDS = "abcdef"


def chain(values):
    """Equal products, each of which reads so many values."""
    nodes = tuple(Node(id, layers.Identity(), (id,), ()) for id in IDS)
    return Structure(dict.fromkeys(IDS, 1000), nodes, (), {}, {}, dict.fromkeys(IDS, (values,)))


def test_one_harmful_product_goes_alone():
    harm = dict.fromkeys(IDS, 1) | {"c": 20}
    assert trimmed(chain(10), harm, IDS, 0.3) == list("abdef")


def test_neighbours_go_together_where_conversions_are_dear():
    harm = dict(zip(IDS, [2, 1, 2, 1, 2, 1], strict=True))
    assert trimmed(chain(0), harm, IDS, 0.35) == list("bdf")
    assert trimmed(chain(1000), harm, IDS, 0.35) == list("ef")


def test_a_product_that_winograd_speeds_up_in_float_goes_first():
    strides = {"a": (2, 2), "b": (1, 1), "c": (2, 2)}
    nodes = tuple(Node(id, layers.Convolution(x), (id,), ("y",)) for id, x in strides.items())
    work, shapes = (
        dict.fromkeys(strides, 9 * 64 * 1000),
        dict.fromkeys("abc", (1,)) | {"y": (1000,)},
    )
    found = Structure(work, nodes, (), {}, dict.fromkeys(strides, 64), shapes)
    assert trimmed(found, {"a": 1.2, "b": 1, "c": 1.2}, "abc", 0.75) == list("ac")
