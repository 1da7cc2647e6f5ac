"""The rows of a float product's input. A convolution's windows, and rows that need padding, are copied."""

from neurun_py.ir import Node, ops
from neurun_py.ir.symbolic import is_open
from neurun_py.kernels.rule import Context
from neurun_py.simd import LANES, Pointer, load, parameters, round_up, routine, store, zeros


@parameters
class Patches:
    x: Pointer  # [images, height, width, channels]
    image: tuple[int, int]
    channels: int
    places: tuple[int, int]  # that the window takes
    window: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[int, int]  # at the top and on the left
    depth: int  # of a row, with the zeros that fill its last span
    in_place: bool


def patches_of(node: Node, span: int, context: Context) -> Patches:
    """Of a FullyConnected, or of a Conv2D of one group over NHWC."""
    op, (x, weights, _) = node.op, node.inputs
    depth = weights.type.size // weights.shape[0]
    image = places = window = stride = dilation = 1, 1
    padding: tuple[int, ...] = ops.NO_PADDING
    if isinstance(op, ops.Conv2D):
        image, places, window = ((shape[1], shape[2]) for shape in (x.shape, node.output.shape, weights.shape))
        stride, dilation, padding = op.stride, op.dilation, op.padding
    is_plain = not is_open(padding) and (window, stride, padding) == ((1, 1), (1, 1), ops.NO_PADDING)
    return Patches(
        x=context.weights.address(x),
        image=image,
        channels=weights.shape[-1],
        places=places,
        window=window,
        stride=stride,
        dilation=dilation,
        padding=(padding[0], padding[2]),
        depth=round_up(depth, span),
        in_place=is_plain and depth % span == 0,
    )


@routine
def gather_patch(patches: Patches, row: int, room: Pointer) -> Pointer:
    """Where a row lies. It may be copied to `room`, which takes a vector more than the depth."""
    if patches.in_place:
        return patches.x + row * patches.depth
    (height, width), line, target = patches.image, row // patches.places[1], room
    image = line // patches.places[0]
    top = line % patches.places[0] * patches.stride[0] - patches.padding[0]
    left = row % patches.places[1] * patches.stride[1] - patches.padding[1]
    # Where a row of the window is contiguous and within the image, it is one run.
    is_whole = patches.dilation[1] == 1 and 0 <= left <= width - patches.window[1]
    runs, size = (1, patches.window[1] * patches.channels) if is_whole else (patches.window[1], patches.channels)
    for down in range(patches.window[0]):
        for across in range(runs):
            y, x = top + down * patches.dilation[0], left + across * patches.dilation[1]
            if 0 <= y < height and 0 <= x < width:
                source = patches.x + ((image * height + y) * width + x) * patches.channels
                for index in range(0, size, LANES):
                    store(target + index, load(source + index))
            else:
                for index in range(0, size, LANES):
                    store(target + index, zeros())
            target += size
    for index in range(patches.window[0] * patches.window[1] * patches.channels, patches.depth, LANES):
        store(room + index, zeros())
    return room


@routine
def gather_tile(patches: Patches, top: int, count: int, room: Pointer) -> Pointer:
    """Where so many rows lie, one after another."""
    first = gather_patch(patches, top, room)
    for number in range(1, count):
        gather_patch(patches, top + number, room + number * patches.depth)
    return first
