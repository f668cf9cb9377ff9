"""Picks the method for a convolution by its shape."""

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.workloads import product
from edgepool.ops.neon.workloads.depthwise import depthwise, is_depthwise
from edgepool.ops.neon.workloads.site import Site
from edgepool.ops.neon.workloads.winograd import best_tiles, winograd


def convolution(site: Site, primitive: Convolution | IntegerConvolution) -> list[Call]:
    if is_depthwise(site.op):
        return depthwise(site)
    if isinstance(primitive, IntegerConvolution):
        return product.integer(site, primitive)
    if not site.frugal and (tiles := best_tiles(site.op)):
        return winograd(site, primitive, tiles)
    return product.direct(site, primitive)
