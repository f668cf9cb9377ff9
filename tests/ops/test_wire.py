import dataclasses
import pickle

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgepool.ops import layers, wire

ARRAYS = st.builds(
    lambda dtype, size: (np.arange(2 * size) % 251).astype(dtype).reshape(size, 2).T,
    st.sampled_from(["bool", "uint8", "int64", "float16", ">f4"]),
    st.sampled_from([0, 1, 7, 2**13 + 1, 2**18 + 3]),
)


@given(
    st.lists(ARRAYS | st.text() | st.just(b"\xc9" * 2**21), max_size=4), st.integers(2**10, 2**21)
)
def test_pieces_are_one_msgpack_stream_however_they_are_cut(values, size):
    pieces = wire.pack_pieces(values)
    assert all(len(piece) <= wire.PIECE_BYTES + 64 for piece in pieces)
    stream = b"".join(pieces)
    recut = [stream[at : at + size] for at in range(0, len(stream), size)]
    for found in (wire.unpack_pieces(pieces), wire.unpack_pieces(recut)):
        for x, value in zip(found, values, strict=True):
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(x, value)
                assert (x.dtype.name, x.flags.aligned, x.flags.writeable) == (
                    value.dtype.name,
                    1,
                    1,
                )
            else:
                assert x == value


@pytest.mark.parametrize("value", [np.ones(2**19), np.ones(3), list(range(99))])
def test_a_stream_that_is_cut_short_is_refused(value):
    *pieces, last = wire.pack_pieces([value])
    with pytest.raises(wire.WireError):
        wire.unpack_pieces([*pieces, last[:-1]])


@pytest.mark.parametrize(
    "packed",
    [
        pickle.dumps(print),
        msgpack.packb(msgpack.ExtType(2, msgpack.packb(["Popen", {"args": "true"}]))),
        wire.pack(np.ones(1, np.uint64)).replace(b"uint64", b"object"),
    ],
)
def test_only_tensors_and_known_descriptors_unpack(packed):
    with pytest.raises(wire.WireError):
        wire.unpack(packed)


@pytest.mark.parametrize(
    "descriptor",
    [
        layers.Activation("Linear", a="1); text("),
        layers.Pooling2d("Max", (2, "text")),
        layers.Convolution(padding=((1, 1), ("text", 1))),
        layers.Convolution(activation="ReLu"),
    ],
    ids=["number", "sides", "padding", "descriptor"],
)
def test_text_cannot_stand_where_a_parameter_is_declared(descriptor):
    with pytest.raises(wire.WireError, match="cannot be"):
        wire.unpack(wire.pack(descriptor))


def test_a_renamed_class_and_field_keep_their_names_on_the_wire(monkeypatch):
    monkeypatch.setattr(wire, "_descriptors", {})
    new = wire.travels_as("Old", after="before")(
        dataclasses.make_dataclass("New", [("after", int)])
    )
    stored = msgpack.packb(msgpack.ExtType(2, msgpack.packb(["Old", {"before": 3}])))
    assert wire.unpack(stored) == new(3)
    assert wire.pack(new(3)) == stored
