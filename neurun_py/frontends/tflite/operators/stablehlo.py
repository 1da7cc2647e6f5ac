"""StableHLO's arithmetic, padding and window reduction, with TFLite's own forms of the last two.

LiteRT runs them on stored values, whatever the scales are.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from neurun_py.frontends.emitter import Emitter
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import as_output, as_stored, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.frontends.windows import Axis
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require, require_extents
from neurun_py.ir.symbolic import larger
from neurun_py.ir.tensor import BOOL

# A longer window is gathered, and reduced in one step.
_MOST_SLICES = 4


class Combination(NamedTuple):
    """One way to combine values: two at a time, along an axis, and as they are scattered."""

    binary: ops.Op
    along: type[ops.Reduction]
    scattered: ops.ScatterReduction


_SUM, _PRODUCT = Combination(ops.Add(), ops.ReduceSum, "add"), Combination(ops.Mul(), ops.ReduceProd, "mul")
_LEAST, _MOST = Combination(ops.Minimum(), ops.ReduceMin, "min"), Combination(ops.Maximum(), ops.ReduceMax, "max")
_ALL, _ANY = Combination(ops.LogicalAnd(), ops.ReduceAll, "min"), Combination(ops.LogicalOr(), ops.ReduceAny, "max")
# For numbers and for bools, in the order of the schema's `ReduceWindowFunction`.
_COMBINATIONS: dict[tuple[str, ...], tuple[Combination | None, Combination]] = {
    ("ADD", "STABLEHLO_ADD"): (_SUM, _ANY),
    ("MUL", "STABLEHLO_MULTIPLY"): (_PRODUCT, _ALL),
    ("MINIMUM", "STABLEHLO_MINIMUM"): (_LEAST, _ALL),
    ("MAXIMUM", "STABLEHLO_MAXIMUM"): (_MOST, _ANY),
    ("LOGICAL_AND", "STABLEHLO_AND"): (None, _ALL),
    ("LOGICAL_OR",): (None, _ANY),
}
_BITWISE: dict[str, ops.Op] = {"STABLEHLO_AND": ops.BitwiseAnd(), "STABLEHLO_SHIFT_LEFT": ops.ShiftLeft()}


def _combination(site: Site, kind: str) -> Combination:
    for kinds, (of_numbers, of_bools) in _COMBINATIONS.items():
        if kind in kinds and (found := of_bools if site.input().dtype == BOOL else of_numbers):
            return found
    raise Unsupported(f"{site.operator.kind} with a body other than a sum, a product, a minimum or a maximum")


def combination_in(site: Site, option: str) -> Combination | None:
    """What the subgraph that this option names does with two values. None if it has no operator."""
    index, subgraphs = site.option(option), site.importer.file.subgraphs
    require(0 <= index < len(subgraphs), f"it calls subgraph {index}, which is missing")
    body = subgraphs[index]
    if not body.operators:
        return None
    operator, *others = body.operators
    is_plain = not others and set(operator.inputs) == set(body.inputs)
    return _combination(site, operator.key if is_plain and not operator.options.get("fusedActivationFunction") else "")


@converts("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MINIMUM", "STABLEHLO_MAXIMUM", *_BITWISE)
def arithmetic(site: Site) -> Operand:
    kind, sides = site.operator.kind, (as_stored(site, 0), as_stored(site, 1))
    op = _BITWISE[kind] if kind in _BITWISE and sides[0].dtype != BOOL else _combination(site, kind).binary
    return as_output(site, site.add(op, *sides))


def _for_each_axis(values: Sequence[int], rank: int, default: int) -> Sequence[int]:
    require(len(values) in (0, rank), f"one of its settings has {len(values)} values, but needs {rank}")
    return values or (default,) * rank


def _spread(
    site: Site, filler: int, dilations: Sequence[int], before: Sequence[int] = (), after: Sequence[int] = ()
) -> Operand:
    """The first input, with input `filler` between its values and around them. Negative padding crops."""
    x, node, rank = as_stored(site), site.emitter, site.input().type.rank
    require(site.input(filler).type.size == 1, "it does not have one value to pad with")
    before, after = _for_each_axis(before, rank, 0), _for_each_axis(after, rank, 0)
    dilations = _for_each_axis(dilations, rank, 1)
    require_extents("dilation", dilations, 1)

    def padded(x: Operand, pads: Sequence[tuple[int, int]]) -> Operand:
        if not any(map(any, pads)):
            return x
        return node.emit(ops.Pad(pads=tuple(pads), value=site.known(site.input(filler)).item()), x)

    for axis, dilation in enumerate(dilations):
        if dilation > 1 and (extent := x.shape[axis]):
            spaced = padded(node.around(x, axis), [(0, 0), (0, 0), (0, dilation - 1), (0, 0)])
            x = node.reshape(spaced, (*x.shape[:axis], extent * dilation, *x.shape[axis + 1 :]))
            x = node.slice(x, {axis: Span(0, (extent - 1) * dilation + 1)})
    sizes = [larger(extent + low + high, 0) for extent, low, high in zip(x.shape, before, after, strict=True)]
    x = padded(x, [(max(low, 0), max(high, 0)) for low, high in zip(before, after, strict=True)])
    return node.slice(x, {axis: Span(max(-before[axis], 0), size) for axis, size in enumerate(sizes)})


@converts("STABLEHLO_PAD")
def pad(site: Site) -> Operand:
    dilations = [1 + gap for gap in site.option("interiorPadding", ())]
    before, after = site.option("edgePaddingLow", ()), site.option("edgePaddingHigh", ())
    return as_output(site, _spread(site, 1, dilations, before, after))


@converts("DILATE")
def dilate(site: Site) -> Operand:
    return as_output(site, _spread(site, 2, site.integers(1, site.input().type.rank)))


def _along_axis(node: Emitter, x: Operand, number: int, axis: Axis, combination: Combination) -> Operand:
    count = larger(axis.places(x.shape[number]), 0)
    if axis.size <= _MOST_SLICES:
        taps = [node.slice(x, {number: Span(tap * axis.dilation, count, axis.stride)}) for tap in range(axis.size)]
        return functools.reduce(functools.partial(node.emit, combination.binary), taps)
    gathered = node.emit(ops.Gather(axis=number), x, axis.coordinates(node, count))
    return node.emit(combination.along(axes=(number + 1,)), gathered)


def _reduce_windows(site: Site, x: Operand, combination: Combination | None, *settings: Sequence[int]) -> Operand:
    """`settings` are the window's sizes, strides and dilations. A box is reduced along each of its sides in turn."""
    node, start = site.emitter, as_stored(site, 1)
    require(combination and start.type.size == 1, "its body is empty, or it does not have one initial value")
    assert combination
    for number, values in enumerate(zip(*[_for_each_axis(each, len(x.shape), 1) for each in settings], strict=True)):
        require_extents("window, stride and dilation", values, 1)
        x = _along_axis(node, x, number, Axis(*values), combination)
    return as_output(site, node.emit(combination.binary, x, node.reshape(start, ())))


@converts("STABLEHLO_REDUCE_WINDOW")
def stablehlo_reduce_window(site: Site) -> Operand:
    padding = site.option("padding", ())
    x = _spread(site, 1, site.option("baseDilations", ()), padding[::2], padding[1::2])
    settings = [site.option(name, ()) for name in ("windowDimensions", "windowStrides", "windowDilations")]
    return _reduce_windows(site, x, combination_in(site, "bodySubgraphIndex"), *settings)


@converts("REDUCE_WINDOW")
def reduce_window(site: Site) -> Operand:
    kinds = {code: kind for code, (kind, *_) in enumerate(_COMBINATIONS, 1)}
    x, kind = as_stored(site), kinds.get(site.option("reduceFunction"), "")
    return _reduce_windows(site, x, _combination(site, kind), *[site.integers(n, x.type.rank) for n in (2, 3, 4)])
