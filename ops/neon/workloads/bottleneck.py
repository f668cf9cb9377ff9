"""Fuses a depthwise convolution with the pointwise ones around it."""

from edgepool.ops.compiler.fusion import SoleProducer
from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Op, Primitive
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.immutable import immutable
from edgepool.ops.neon.jit.arguments import BottleneckArguments, Destination, Panels
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.microkernels import TABLE_PADDING
from edgepool.ops.neon.workloads import depthwise
from edgepool.ops.neon.workloads.builder import WorkloadBuilder, residual_index
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.gemm import by_group, is_pointwise, packed_bias, packed_weights
from edgepool.ops.neon.workloads.integer_gemm import integer_panels
from edgepool.ops.neon.workloads.layout import aligned, ceil_div, evened, geometry
from edgepool.ops.neon.workloads.packing import Form

_PIXELS_PER_BAND = 96


@immutable
class Bottleneck(Primitive):
    """The unfused expand, depthwise and project ops, planned for one row.

    The fused op's inputs are the input of the first, and the residual of the last if it has one.
    """

    operands = range(1, 3)
    rows = ("merge",)
    expand: Op | None
    depthwise: Op
    project: Op

    @property
    def parts(self) -> list[Op]:
        return [op for op in (self.expand, self.depthwise, self.project) if op]

    def multiplications(self, op: Op) -> int:
        rows = op.output.size // self.project.output.size
        return rows * sum(part.multiplications for part in self.parts)


def _is_pointwise(op: Op) -> bool:
    primitive = op.primitive
    if not isinstance(primitive, Convolution | IntegerConvolution) or primitive.groups > 1:
        return False
    x, weights = op.inputs[:2]
    return weights.is_constant and is_pointwise(x, op.output, primitive.window)


def _is_plain_depthwise(op: Op) -> bool:
    is_plain = depthwise.is_depthwise(op) and not _residual(op)
    return is_plain and op.inputs[0].shape[3] == op.output.shape[3]


def _residual(op: Op) -> tuple[Tensor, ...]:
    return op.inputs[residual_index(op) :]


def fuse_bottleneck(op: Op, sole_producer: SoleProducer) -> Op | None:
    def feeding(consumer: Op) -> Op | None:
        x = consumer.inputs[0]
        producer = sole_producer(x)
        reused = any(other.storage is x.storage for other in consumer.inputs[1:])
        return producer if producer and producer.output.shape == x.shape and not reused else None

    middle = feeding(op) if _is_pointwise(op) else None
    if middle is None or not _is_plain_depthwise(middle):
        return None
    first = feeding(middle)
    if first is not None and not (_is_pointwise(first) and not _residual(first)):
        first = None
    inputs = (first or middle).inputs[0], *_residual(op)
    return Op(op.id, Bottleneck(first, middle, op), inputs, op.output)


def _pointwise(builder: WorkloadBuilder, op: Op) -> tuple[Panels, Bytes, Bytes]:
    if not isinstance(op.primitive, Convolution):
        _, panels, packed, biases = integer_panels(builder, op)
        return panels, packed, Bytes(biases)
    weights, bias = op.inputs[1:3]
    form = Form.of_floats(op.output.dtype, 1, weights.shape[3], weights.shape[0])
    packed, _ = packed_weights(builder, 1, form, by_group(weights, 1))
    ending = finish(op.primitive.activations, op.output.dtype)
    return form.panels(ending), packed, Bytes(packed_bias(builder, bias))


def _pitch(channels: int, size: int) -> int:
    """Floats start on cache lines. Bytes leave no gaps, so that a table takes them in one run."""
    return aligned(size * channels) if size > 1 else channels


def bottleneck(builder: WorkloadBuilder, primitive: Bottleneck) -> list[Call]:
    middle, x, y = primitive.depthwise, builder.op.inputs[0], builder.op.output
    assert isinstance(middle.primitive, Convolution | IntegerConvolution)
    window, wide = middle.primitive.window, middle.inputs[0]
    (_, height, width, channels), (images, out_height, out_width, _) = wide.shape, y.shape
    share = builder.per_part(images * out_height, out_width * channels)
    per_part = evened(out_height, max(share, ceil_div(out_height, builder.threads)))
    per_band = evened(per_part, ceil_div(_PIXELS_PER_BAND, out_width))
    reach = (per_band - 1) * window.strides[0] + (window.kernel[0] - 1) * window.dilations[0] + 1
    ring_lines = min(reach, height) if primitive.expand else height
    project, size = _pointwise(builder, primitive.project), x.dtype.itemsize
    if primitive.expand is None:
        expand, pitch = (project[0]._replace(total=0), *project[1:]), size * channels
    else:
        expand = _pointwise(builder, primitive.expand)
        pitch = _pitch(expand[0].slices[0].width, size)
    band_pitch = _pitch(channels, size)
    band = aligned(8 * (max(ring_lines * width, per_band * out_width) + TABLE_PADDING))
    rings, ring_bytes = band + per_band * out_width * band_pitch, ring_lines * width * pitch
    into_band = Destination(False, Bytes(), Bytes(), band_pitch)
    lines = depthwise.plan(builder, middle, Bytes(), pitch, ring_lines, into_band)
    record = BottleneckArguments(
        geometry(wide.shape, middle.output.shape, window),
        builder.input(0),
        size * x.shape[3],
        *expand,
        lines._replace(lines_per_part=per_part),
        *project,
        builder.target(1),
        per_band,
        ring_lines,
        rings,
        ring_bytes,
        band,
    )
    parts = images * ceil_div(out_height, per_part)
    return [Call(kernel("bottleneck.run"), record, parts, rings + expand[0].total * ring_bytes)]
