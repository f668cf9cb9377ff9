"""Seeded ONNX graphs with open sizes, made of the patterns that the compiler rewrites."""

import itertools

import numpy as np

from tests.support.onnx_text import build, ints

SIZES = [(3, 3), (4, 7), (2, 5), (9, 2), (6, 6), (7, 5), (1, 1), (8, 3), (13, 9), (1, 4), (3, 3)]
"""The plan for the fifth is recorded, so two open sizes happen to be equal on its tape."""


class Writer:
    """Each step reads recent tensors, so that some have several readers. Some are outputs too."""

    steps = ()

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.lines, self.constants, self.numbers = [], {}, itertools.count()
        self.width = self.pick(3, 16, 16, 32)
        self.tensors = [self.first()]
        for _ in range(self.rng.integers(3, 9)):
            step, earlier = getattr(self, self.pick(*self.steps)), self.recent()
            self.tensors.append(step(*earlier))
        names = [name for name, _ in self.tensors[1:]]
        outputs = {*self.last(names[-1]), self.pick(*names, *names[-1:] * 8)}
        nodes, outputs = " ".join(self.lines), ", ".join(sorted(outputs))
        self.model = build(nodes, self.row(2, 2), self.constants, outputs=outputs)
        for port in self.model.graph.input:
            port.type.tensor_type.ClearField("shape")

    def first(self):
        return "x", self.width

    def last(self, name):
        return [name]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def recent(self):
        return self.pick(*self.tensors, *self.tensors[-1:] * 12)

    def like(self, width):
        return self.pick(*[name for name, own in self.tensors if own == width])

    def normal(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def node(self, operator, *inputs):
        names = []
        for x in inputs:
            names.append(x if isinstance(x, str) else f"c{next(self.numbers)}")
            if not isinstance(x, str):
                self.constants[names[-1]] = x
        self.lines.append(f"t{next(self.numbers)} = {operator}({', '.join(names)})")
        return self.lines[-1].split()[0]

    def activation(self, x, width):
        return self.node(self.pick("Relu", "Sigmoid", "HardSwish", "Tanh", "Neg"), x), width

    def binary(self, x, width):
        return self.node(self.pick("Add", "Add", "Sub", "Max"), x, self.like(width)), width


class Images(Writer):
    """Maps [1, width, 2 * a, 2 * b]."""

    steps = ("pointwise", "windowed", "block", "join", "join", "part", "pyramid", "shuffle")
    steps += ("activation", "binary", "twins", "flip")

    def row(self, a, b):
        return {"x": self.normal(1, self.width, 2 * a, 2 * b)}

    def last(self, name):
        corner = self.node("Slice", name, ints(-1), ints(99), ints(self.pick(1, 2, 3)))
        return [self.pick(name, corner)]

    def convolution(self, x, width, outputs, side=1, stride=1, groups=1):
        weights = self.normal(outputs, width // groups, side, side, scale=(groups / width) ** 0.5)
        window = f"pads = {[side // 2] * 4}, strides = {[stride] * 2}, group = {groups}"
        return self.node(f"Conv<{window}>", x, weights / side, self.normal(outputs)), outputs

    def pointwise(self, x, width):
        return self.convolution(x, width, self.pick(5, 16, 32, 48, width))

    def windowed(self, x, width):
        return self.convolution(x, width, self.pick(19, 32, 64), self.pick(3, 3, 5))

    def block(self, x, width):
        wide, inner = self.activation(*self.convolution(x, width, self.pick(7, 40, 96)))
        mixed = self.convolution(wide, inner, inner, self.pick(3, 5), groups=inner)
        return self.binary(*self.convolution(*self.activation(*mixed), width))

    def twins(self, x, width):
        side = self.pick(1, 3)
        for _ in range(3):
            x, _ = self.convolution(x, width, width, side)
        return x, width

    def joined(self, pieces):
        names, widths = zip(*pieces, strict=True)
        return self.node("Concat<axis = 1>", *names), sum(widths)

    def join(self, x, width):
        whole = self.joined([(x, width), *(self.recent() for _ in range(self.pick(1, 2)))])
        return self.pointwise(*whole) if whole[1] > 64 or self.pick(0, 1) else whole

    def part(self, x, width):
        start = self.pick(0, width // 2)
        count = max(width // 2, 1)
        return self.node("Slice", x, ints(start), ints(start + count), ints(1)), count

    def pyramid(self, x, width):
        coarse, inner = self.convolution(x, width, self.pick(16, 32), 3, 2)
        large = self.node("Resize", coarse, "", np.float32([1, 1, 2, 2])), inner
        return self.pointwise(*self.joined([large, self.recent()][:: self.pick(1, -1)]))

    def shuffle(self, x, width):
        whole, width = self.joined([(x, width), (self.like(width), width)])
        shape = self.node("Shape", whole)
        sides = self.node("Slice", shape, ints(2), ints(4))
        grouped = self.node("Reshape", whole, self.node("Concat<axis = 0>", ints(1, 2, -1), sides))
        turned = self.node("Transpose<perm = [0, 2, 1, 3, 4]>", grouped)
        return self.node("Reshape", turned, shape), width

    def flip(self, x, width):
        axis = ints(self.pick(1, 2, 3))
        return self.node("Slice", x, ints(-1), ints(-9999), axis, ints(-1)), width


class Bytes(Images):
    """The same on quantised maps, with extreme zero points and weights."""

    steps = ("pointwise", "windowed", "block", "block", "activation", "binary", "twins", "flip")

    def first(self):
        self.type = self.pick(np.int8, np.uint8)
        return self.quantised("x"), self.width

    def quantised(self, x):
        low, high = np.iinfo(self.type).min, np.iinfo(self.type).max
        zero = self.type(self.pick(low, low, high, low + 128, low + 77))
        scale = np.float32(self.pick(0.02, 0.02, 0.05, 0.1, 0.004, 3))
        levels = self.node("QuantizeLinear", x, scale, zero)
        return self.node("DequantizeLinear", levels, scale, zero)

    def convolution(self, x, width, outputs, side=1, stride=1, groups=1):
        spread, shape = self.pick(8, 25, 40, 300), (outputs, width // groups, side, side)
        levels = self.normal(*shape, scale=spread).clip(-128, 127).astype(np.int8)
        scale = np.float32((groups / width) ** 0.5 / side / min(spread, 100))
        zero = np.int8(self.pick(0, 0, 0, 5, -128, 127))
        weights = self.node("DequantizeLinear", levels, scale, zero)
        bias = self.normal(outputs) * self.rng.choice(np.float32([1] * 15 + [1000]), outputs)
        window = f"pads = {[side // 2] * 4}, group = {groups}"
        return self.quantised(self.node(f"Conv<{window}>", x, weights, bias)), outputs

    def activation(self, x, width):
        gate = self.quantised(super().activation(x, width)[0])
        return self.quantised(self.node("Mul", x, gate)) if self.pick(0, 0, 1) else gate, width

    def binary(self, x, width):
        terms = [x, self.like(width)][:: self.pick(1, -1)]
        return self.quantised(self.node(self.pick("Add", "Add", "Sub"), *terms)), width


class Tokens(Writer):
    """Sequences [b, a, width], with a mask over the tokens."""

    steps = ("dense", "dense", "attention", "attention", "normalised", "activation", "binary")
    steps += ("positions", "doubled")

    def row(self, a, b):
        mask = np.where(
            self.rng.random((b % 3 + 1, 1, 1, a)) < 0.3, np.float32(-1e9), np.float32(0)
        )
        mask[..., :1] = 0
        return {"x": self.normal(b % 3 + 1, a, self.width), "mask": mask}

    def last(self, name):
        start, stop = self.pick((0, 1), (-1, 99), (1, 3), (2, 99))
        some = self.node("Slice", name, ints(start), ints(stop), ints(self.pick(0, 1, 1, 1)))
        self.tensors.append((some, 0))
        return [self.node("Neg", some)]

    def dense(self, x, width, outputs=None):
        outputs = outputs or self.pick(8, 17, 32, width)
        product = self.node("MatMul", x, self.normal(width, outputs, scale=width**-0.5))
        return self.node("Add", product, self.normal(outputs)), outputs

    def normalised(self, x, width):
        return self.node("LayerNormalization", x, self.normal(width), self.normal(width)), width

    def positions(self, x, width):
        length = self.node("Shape<start = 1, end = 2>", x)
        return self.node(
            "Add", x, self.node("Slice", self.normal(64, width), ints(0), length)
        ), width

    def doubled(self, x, width):
        return self.node("Concat<axis = 2>", x, self.like(width)), 2 * width

    def attention(self, x, width):
        depth = self.pick(4, 9, 16)
        q, k, v = (
            self.node(
                f"Transpose<perm = {order}>",
                self.node("Reshape", self.dense(x, width, 2 * depth)[0], ints(0, 0, 2, depth)),
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        if self.pick(0, 1):
            q, k = (self.node("Mul", factor, np.float32(0.5)) for factor in (q, k))
        scores = self.node("Div", self.node("MatMul", q, k), np.float32(depth**0.5))
        for term in self.pick([], ["mask"], [self.normal(2, 1, 1), "mask"]):
            scores = self.node("Add", scores, term)
        mixed = self.node("MatMul", self.node("Softmax", scores), v)
        turned = self.node("Transpose<perm = [0, 2, 1, 3]>", mixed)
        return self.node("Reshape", turned, ints(0, 0, 2 * depth)), 2 * depth
