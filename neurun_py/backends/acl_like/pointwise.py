"""1x1 convolutions. The planes of the input are the rows of the panel, as they lie or copied closer together."""

from neurun_py.backends.acl_like.blocks import Blocks, blocks_of, choose_span, locate
from neurun_py.backends.acl_like.geometry import Geometry
from neurun_py.backends.acl_like.matrix import Destination, Filters, PlanarTiling, product_of
from neurun_py.backends.acl_like.product import StripeProduct
from neurun_py.kernels import budgets
from neurun_py.kernels.matmul.packing import Packer
from neurun_py.simd import LANES, Kernel, Pointer, call, load, parameters, share, store
from neurun_py.simd.kernel import LINE_FLOATS, odd_lines


@parameters
class PlanarPointwise(Kernel):
    product: StripeProduct
    blocks: Blocks
    x: Pointer
    depth: int  # of a group
    pitch: int  # of the panel; 0 where the input serves as it lies

    def run(self, worker: int, workers: int, thread: int) -> None:
        blocks = self.blocks
        first, stop = share(blocks.count, worker, workers)
        for number in range(first, stop):
            image, group, first_stripe, stop_stripe, _, _, pixel, count = locate(blocks, number)
            panel = source = self.x + ((image * blocks.groups + group) * self.depth * blocks.width + pixel)
            if self.pitch:
                panel = blocks.panels + thread * blocks.panel_size
                for channel in range(self.depth):
                    for place in range(0, count, LANES):
                        store(panel + channel * self.pitch + place, load(source + channel * blocks.width + place))
            call(self.product, panel, thread, image, first_stripe, stop_stripe, pixel, count)


def pointwise_kernel(
    geometry: Geometry,
    tiling: PlanarTiling,
    x: Pointer,
    filters: Filters,
    target: Destination,
    parts: int,
    packer: Packer,
) -> PlanarPointwise:
    depth = geometry.terms
    span = choose_span(geometry, tiling, max(budgets.PLANAR_CHUNK // (4 * depth), 2 * tiling.pixels), parts)
    # Planes that fall into the same cache sets, or off the vectors' grid, are worth a copy that several stripes use.
    # Most planes do one or the other, so an open one is taken to.
    plane = geometry.plane
    awkward = tiling.may_be_short or plane % (8 * LINE_FLOATS) == 0 or (plane % tiling.lanes and plane > tiling.pixels)
    copies = awkward and tiling.stripes(geometry) > 2
    pitch = odd_lines(span) if copies else 0
    product = product_of(geometry, tiling, filters, pitch if copies else plane, target, packer)
    blocks = blocks_of(geometry, tiling, (1, span), depth * pitch, parts)
    return PlanarPointwise(product=product, blocks=blocks, x=x, depth=depth, pitch=pitch, parts=parts)
