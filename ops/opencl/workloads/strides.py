"""Finds one position in several strided views of the same shape."""

from collections.abc import Mapping, Sequence

from edgepool.ops.compiler.tensor import Shape, coalesce
from edgepool.ops.immutable import immutable
from edgepool.ops.opencl.codegen.launch import Arguments, Divisor


@immutable
class Walk:
    """A shape with the fewest axes, and the strides of each view by name."""

    shape: Shape
    strides: Mapping[str, Shape]

    @classmethod
    def over(cls, shape: Sequence[int], strides: Mapping[str, Sequence[int]]) -> "Walk":
        sides, merged = coalesce(shape, list(strides.values()))
        return cls(sides, dict(zip(strides, merged, strict=True)))

    def padded(self, rank: int) -> "Walk":
        """With at least `rank` axes, so that one program serves many shapes."""
        extra = rank - len(self.shape)
        strides = {name: (0,) * extra + steps for name, steps in self.strides.items()}
        return Walk((1,) * extra + self.shape, strides)

    def by_vectors(self, width: int) -> "Walk":
        strides = {name: (*s[:-1], s[-1] * width) for name, s in self.strides.items()}
        return Walk((*self.shape[:-1], self.shape[-1] // width), strides)

    @property
    def arguments(self) -> Arguments:
        arguments: Arguments = {f"side{i}": Divisor(n) for i, n in enumerate(self.shape) if i}
        for name, steps in self.strides.items():
            arguments |= {f"{name}_stride{axis}": stride for axis, stride in enumerate(steps)}
        return arguments

    @property
    def source(self) -> str:
        """Defines `locate`, which gives each view's offset at an index in row-major order."""
        axes = range(len(self.shape))
        lines = [
            f"typedef struct {{ int {', '.join(self.strides)}; }} Offsets;",
            "INLINE Offsets locate(Operands o, uint index) {",
            *(f"    const int i{i} = split(&index, o.side{i});" for i in reversed(axes[1:])),
            "    const int i0 = index;",
            "    Offsets at;",
        ]
        for name in self.strides:
            offset = " + ".join(f"i{axis} * o.{name}_stride{axis}" for axis in axes)
            lines.append(f"    at.{name} = {offset};")
        return "\n".join([*lines, "    return at;", "}\n"])
