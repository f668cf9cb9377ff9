"""Graphs in the cache. One that is loaded has views of the mapped file as its constants."""

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgepool.ops import mapped, wire
from edgepool.ops.cache import MODELS, RELEASE, cache_folder
from edgepool.ops.compiler.tensor import Array, type_name
from edgepool.ops.graph.frozen import FrozenGraph, Node

_ALIGNMENT, _LENGTH_BYTES = 64, 8


def stored_graph(key: bytes) -> FrozenGraph | None:
    """The graph that this release stored under the key, if it is still there and whole."""
    if (content := mapped.load(name := _name(key))) is None:
        return None
    with contextlib.suppress(OSError):
        os.utime(cache_folder() / name.parent, (time.time(),) * 2)
    return _unpacked(content)


def store_graph(key: bytes, graph: FrozenGraph) -> FrozenGraph:
    """The same graph, from the cache if that could take it. The caller should drop its own."""
    pieces: list[bytes | memoryview] = []
    starts, end = {}, 0
    # The small constants lie together, since they are the ones that every start reads.
    for x in sorted({id(x): x for x in graph.constants.values()}.values(), key=lambda x: x.nbytes):
        gap = -x.nbytes % _ALIGNMENT
        pieces += np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, bytes(gap)
        starts[id(x)], end = end, end + x.nbytes + gap
    places = {n: (x.shape, type_name(x.dtype), starts[id(x)]) for n, x in graph.constants.items()}
    # A model has few distinct layers, so each is stored and later unpacked only once.
    layers = {node.layer.signature: node.layer for node in graph.nodes}
    numbers = {signature: number for number, signature in enumerate(layers)}
    nodes = [(n.id, numbers[n.layer.signature], n.inputs, n.outputs) for n in graph.nodes]
    head = wire.pack((replace(graph, nodes=(), constants={}), [*layers.values()], nodes, places))
    content = mapped.store(_name(key), [*pieces, head, end.to_bytes(_LENGTH_BYTES)])
    return graph if content is None else _unpacked(content)


def graph_identity(graph: FrozenGraph) -> bytes:
    """Names a graph for this release, to keep what was learnt by running it."""
    nodes = [(node.layer.signature, node.inputs, node.outputs) for node in graph.nodes]
    constants = {name: mapped.identity(x) for name, x in graph.constants.items()}
    described = wire.pack((RELEASE, replace(graph, nodes=(), constants={}), nodes, constants))
    return hashlib.sha256(described).digest()


def _name(key: bytes) -> Path:
    return Path(MODELS, hashlib.sha256(RELEASE.encode() + key).hexdigest()[:32], "graph")


def _unpacked(content: Array) -> FrozenGraph:
    start = int.from_bytes(content[-_LENGTH_BYTES:].tobytes())
    head, layers, listed, places = wire.unpack(content[start:-_LENGTH_BYTES].data)
    constants = {
        name: np.ndarray(shape, dtype, content, at) for name, (shape, dtype, at) in places.items()
    }
    nodes = tuple(Node(id, layers[number], *names) for id, number, *names in listed)
    graph: FrozenGraph = replace(head, nodes=nodes, constants=constants)
    return graph
