"""Constants made from others. Large ones are computed only when a backend packs them."""

from collections.abc import Callable, Sequence

import numpy as np

from neurun_py.ir import Constant, Graph, Operand, Permutation, Shape, TensorType


def derived(
    graph: Graph, type: TensorType, recipe: str, compute: Callable[..., np.ndarray], sources: Sequence[Operand]
) -> Operand:
    """A constant of `compute(*arrays of sources)`. `recipe` spells out all else that it depends on."""
    constants = [source.constant for source in sources if source.constant]
    constant = Constant.derive(f"{recipe} {type.shape} {type.dtype.char}", compute, constants, type.nbytes)
    return graph.new_operand(type, sources[0].name, constant)


def expanded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def transposed_constant(graph: Graph, constant: Operand, permutation: Permutation) -> Operand:
    """The constant, expanded to the permutation's rank as broadcasting would, and transposed."""
    if constant.type.size == 1 and not constant.quantization:
        return constant
    shape = expanded(constant.shape, len(permutation))
    type = constant.type.reshaped(shape)
    assert type, "leading dimensions of 1 leave a quantised axis whole"
    return derived(
        graph,
        type.transposed(permutation),
        f"transpose {permutation}",
        lambda array: array.reshape(shape).transpose(permutation),
        [constant],
    )


def scalar(operand: Operand) -> float | None:
    """The value of a float constant of one element."""
    if operand.constant is None or operand.dtype.kind != "f" or operand.type.size != 1:
        return None
    return float(operand.data.item())


def varies_only_along(constant: Operand, axis: int, rank: int) -> bool:
    """Whether this is a constant that, broadcast to `rank`, has at most one value for each index along `axis`."""
    if constant.constant is None or len(constant.shape) > rank:
        return False
    return constant.type.size == expanded(constant.shape, rank)[axis]
