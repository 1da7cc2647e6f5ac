"""Einsum, as transposes, sums and matrix products."""

import math
import re
from collections.abc import Collection, Sequence

from neurun_py.frontends.onnx.builder import Builder
from neurun_py.frontends.onnx.converters.matrix import multiply
from neurun_py.frontends.onnx.converters.registry import converts
from neurun_py.ir import Operand, ops
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import require

# A letter, or for an axis under the ellipsis its negative position there.
Label = str | int
Term = tuple[Operand, list[Label]]

_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


@converts("Einsum")
def einsum(node: Builder, first: Operand, *others: Operand) -> Operand:
    given, arrow, wanted = node["equation"].replace(" ", "").partition("->")
    require(given.count(",") == len(others), "its equation does not have one term for each input")
    terms = []
    for x, subscripts in zip((first, *others), given.split(","), strict=True):
        labels = _labels(subscripts, len(x.shape) - len(subscripts.replace("...", "")))
        require(len(labels) == len(x.shape), f"its equation does not fit {x.type}")
        terms.append((x, labels))
    used = [label for _, labels in terms for label in labels]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in used if isinstance(x, str) and used.count(x) == 1))
    output = _labels(wanted, len({label for label in used if isinstance(label, int)}))
    require(set(output) <= set(used) and len(set(output)) == len(output), "its equation has an impossible output")

    result = _diagonal(node, terms[0])
    for index, term in enumerate(terms[1:], 2):
        later = {*output, *(label for _, labels in terms[index:] for label in labels)}
        result = _contract(node, result, _diagonal(node, term), later)
    return _arranged(node, _summed(node, result, output), output)


def _labels(subscripts: str, hidden: int) -> list[Label]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise ops.InvalidOperation("its equation cannot be read")
    return [*match[1], *range(-hidden if match[2] else 0, 0), *match[3]]


def _arranged(node: Builder, term: Term, order: Sequence[Label]) -> Operand:
    x, labels = term
    return node.transpose(x, tuple(map(labels.index, order)))


def _diagonal(node: Builder, term: Term) -> Term:
    """The term with each label once."""
    x, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        x = node.transpose(x, (*rest, *pair))
        extent = x.shape[-1]
        require(x.shape[-2] == extent, "it takes the diagonal of axes that differ in size")
        x = node.slice(node.reshape(x, (*x.shape[:-2], extent * extent)), {len(rest): Span(0, extent, extent + 1)})
        labels = [*(labels[axis] for axis in rest), repeated[0]]
    return x, labels


def _summed(node: Builder, term: Term, kept: Collection[Label]) -> Term:
    x, labels = term
    if axes := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        x = node.emit(ops.ReduceSum(axes=axes), x)
    return x, [label for label in labels if label in kept]


def _contract(node: Builder, left: Term, right: Term, later: Collection[Label]) -> Term:
    left, right = _summed(node, left, {*later, *right[1]}), _summed(node, right, {*later, *left[1]})
    batch = [label for label in left[1] if label in right[1] and label in later]
    inner = [label for label in left[1] if label in right[1] and label not in later]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    a, b = _arranged(node, left, batch + inner + rows), _arranged(node, right, batch + inner + columns)
    first, last = len(batch), len(batch) + len(inner)
    depths = ops.broadcast(a.shape[first:last], b.shape[first:last])

    def as_matrices(x: Operand) -> Operand:
        x = node.expand(x, (*x.shape[:first], *depths, *x.shape[last:]))
        return node.reshape(x, (*x.shape[:first], math.prod(depths), math.prod(x.shape[last:])))

    result = multiply(node, node.transpose(as_matrices(a), (*range(first), first + 1, first)), as_matrices(b))
    return node.reshape(result, (*result.shape[:first], *a.shape[last:], *b.shape[last:])), batch + rows + columns
