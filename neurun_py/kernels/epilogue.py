"""Elementwise float operations that a producer applies to its results while they are still in registers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from neurun_py.contract import WeightStore
from neurun_py.ir import Node, Operand, Shape, ops
from neurun_py.ir.symbolic import typical
from neurun_py.ir.tensor import FLOAT32
from neurun_py.kernels.functions import clamped, function_of
from neurun_py.kernels.rule import IsFree, needs_float32
from neurun_py.simd import LANES, Pointer, Vector, convert, iota, load, minimum, parameters, splat, static, where

LONGEST = 4

# How a second operand lines up with the result. "padded" is "full" with zeros for the channels that it lacks.
# Only a FullyConnected takes one value for each "row".
Extent = Literal["scalar", "channel", "row", "full", "padded"]


@parameters
class EpilogueInput:
    extent: Extent = static()
    data: Pointer
    channels: int


@parameters
class EpilogueStage:
    op: ops.Op = static()
    function: Callable[..., Vector] = static()
    terms: tuple[EpilogueInput | None, ...]  # one for each input; None is the value so far


@parameters
class Epilogue:
    clamp: ops.Clamp = static()
    stages: tuple[EpilogueStage, ...] = ()

    def interleaved(self, value: Vector, pixel: Any, channel: Any) -> Vector:
        """Finish a vector of channels, from `channel` on, of a pixel that is counted across the batch."""

        def read(term: EpilogueInput) -> Vector:
            if term.extent == "channel":
                return load(term.data + channel, value.lanes)
            if term.extent == "row":
                return splat(term.data[pixel], value.lanes)
            row = term.data + pixel * term.channels
            if term.extent == "full":
                return load(row + channel, value.lanes)
            present = iota(value.lanes) < convert(term.channels - channel, "int32")
            return where(present, load(row + minimum(term.channels, channel), value.lanes), 0.0)

        return self._apply(value, read)

    def planar(self, value: Vector, image: Any, channel: Any, pixel: Any, plane: Any) -> Vector:
        """Finish a vector of pixels, from `pixel` on, in one channel of `plane` pixels."""

        def read(term: EpilogueInput) -> Vector:
            if term.extent == "channel":
                return splat(term.data[channel], value.lanes)
            own = channel if term.extent == "full" else minimum(term.channels - 1, channel)
            pixels = load(term.data + (image * term.channels + own) * plane + pixel, value.lanes)
            return pixels if term.extent == "full" else where(term.channels > channel, pixels, 0.0)

        return self._apply(value, read)

    def _apply(self, value: Vector, read: Callable[[EpilogueInput], Vector]) -> Vector:
        value = clamped(value, self.clamp)
        for stage in self.stages:
            inputs = [
                value if term is None else splat(term.data[0], value.lanes) if term.extent == "scalar" else read(term)
                for term in stage.terms
            ]
            value = stage.function(stage.op, *inputs)
        return value


def with_sizes(epilogue: Epilogue, size: Callable[[int], int]) -> Epilogue:
    """The same, with each term's count of channels passed through `size`."""

    def sized(term: EpilogueInput | None) -> EpilogueInput | None:
        return replace(term, channels=size(term.channels)) if term and term.extent in ("full", "padded") else term

    return replace(epilogue, stages=tuple(replace(s, terms=tuple(map(sized, s.terms))) for s in epilogue.stages))


def epilogue_nodes(node: Node, is_free: IsFree, channel_axis: int) -> list[Node]:
    """The nodes that can be the epilogue of `node`, with any Pad that only adds channels to one of their inputs."""
    chain: list[Node] = []
    result = node.output
    while len(chain) < LONGEST and (user := result.sole_consumer) and is_free(user):
        if not function_of(user.op) or needs_float32(user) or user.output.shape != result.shape:
            break
        others = [operand for operand in dict.fromkeys(user.inputs) if operand is not result]
        extents = [_extent(operand.shape, result.shape, channel_axis) for operand in others]
        if None in extents or ("row" in extents and not isinstance(node.op, ops.FullyConnected)):
            break
        pads = [pad for operand in others if (pad := _channel_pad(operand, user, channel_axis)) and is_free(pad)]
        chain += [*pads, user]
        result = user.output
    return chain


def channel_epilogue_nodes(node: Node, is_free: IsFree) -> list[Node]:
    """The epilogue of a step with channels last. Few channels leave most lanes idle, so a separate pass is faster."""
    return (
        epilogue_nodes(node, is_free, -1)
        if node.output.shape[-1] > LANES // 4 or typical(node.output.type.size) < 1024
        else []
    )


def build_epilogue(nodes: Sequence[Node], channel_axis: int, weights: WeightStore) -> tuple[Epilogue, Operand]:
    """The epilogue of a step whose first node is the producer, and the operand that the step writes."""
    result, stages = nodes[0].output, []

    def term(operand: Operand) -> EpilogueInput:
        extent = _extent(operand.shape, result.shape, channel_axis)
        assert extent
        if operand.producer and operand.producer in nodes:
            extent, operand = "padded", operand.producer.inputs[0]
        channels = operand.shape[channel_axis] if extent == "padded" else result.shape[channel_axis]
        return EpilogueInput(extent=extent, data=weights.address(operand), channels=channels)

    for node in nodes[1:]:
        if function := function_of(node.op):
            terms = tuple(None if operand is result else term(operand) for operand in node.inputs)
            stages.append(EpilogueStage(op=node.op, function=function, terms=terms))
            result = node.output
    return Epilogue(clamp=getattr(nodes[0].op, "clamp", ops.NO_CLAMP), stages=tuple(stages)), result


def _extent(shape: Shape, result: Shape, channel_axis: int) -> Extent | None:
    size = math.prod(shape)
    if size == 1:
        return "scalar"
    if size == ((1,) * (len(result) - len(shape)) + shape)[channel_axis]:
        return "channel"
    if channel_axis == -1 and shape == (*result[:-1], 1) and size != math.prod(result):
        return "row"
    return "full" if size == math.prod(result) else None


def _channel_pad(operand: Operand, user: Node, channel_axis: int) -> Node | None:
    pad = operand.producer
    if not (pad and isinstance(pad.op, ops.Pad) and operand.sole_consumer is user and operand.dtype == FLOAT32):
        return None
    if (
        operand.shape != user.output.shape
        or not pad.inputs[0].type.size
        or (pad.op.mode, pad.op.value) != ("constant", 0)
    ):
        return None
    return pad if sum(map(sum, pad.op.pads)) == pad.op.pads[channel_axis][1] else None
