import numpy as np
import pytest

from neurun_py import ModelError
from neurun_py.ir import Constant, Quantization, TensorType, ops, verify
from neurun_py.ir.tensor import FLOAT32, INT8
from support.ir_graphs import Net


@pytest.mark.parametrize(
    ("op", "shapes", "problem"),
    [
        (ops.Conv2D(), [(1, 4, 4, 3), (8, 3, 3, 4), (8,)], "do not fit an input of 3 channels"),
        (ops.Conv2D(), [(1, 4, 4, 3), (8, 3, 3, 3), (7,)], "it has 8 output channels"),
        (ops.Conv2D(stride=(0, 1)), [(1, 4, 4, 3), (8, 3, 3, 3), (8,)], r"its stride \[0, 1\] is outside"),
        (ops.MaxPool2D(window=(5, 1)), [(1, 4, 4, 3)], "does not fit the padded image"),
        (ops.Add(), [(2, 3), (4,)], "do not broadcast"),
        (ops.Add(), [(2, 3)], "it takes 2 inputs, but has 1"),
        (ops.Slice(starts=(2,), sizes=(2,), steps=(2,)), [(4,)], "lie outside an axis of 4"),
        (ops.Transpose(permutation=(0, 0)), [(2, 2)], "is no permutation"),
        (ops.Reshape(shape=(5,)), [(2, 2)], "cannot take the shape"),
    ],
)
def test_an_operation_that_does_not_fit_its_inputs_is_named(op, shapes, problem):
    net = Net()
    with pytest.raises(ModelError, match=rf'net: node 0 \({op.name} "n0"\): .*{problem}'):
        net(op, *[net.input(*shape) for shape in shapes])


def test_a_declared_shape_is_inferred_again():
    net = Net()
    y = net(ops.Relu(), net.input(2, 3))
    y.type = TensorType((2, 4), FLOAT32)
    with pytest.raises(ModelError, match=r"declared float32\[2,4\], but its inputs give float32\[2,3\]"):
        verify(net.done(y))


def test_cycles_and_undefined_operands_are_refused():
    net = Net()
    first = net(ops.Relu(), net.input(2))
    graph = net.done(net(ops.Neg(), first))
    graph.set_inputs(first.producer, [graph.outputs["y0"]])
    with pytest.raises(ModelError, match="depends on a cycle"):
        verify(graph)
    graph.set_inputs(first.producer, [graph.new_operand(first.type, "lost")])
    with pytest.raises(ModelError, match=r'"lost".*nothing defines it'):
        verify(graph)


def test_a_per_channel_axis_follows_transposes_and_reshapes():
    tensor = TensorType((2, 3, 4), INT8, Quantization((1.0, 2.0, 3.0), (0, 0, 0), axis=1))
    assert tensor.transposed((1, 2, 0)).quantization.axis == 0
    assert tensor.reshaped((1, 2, 3, 2, 2)).quantization.axis == 2
    assert tensor.reshaped((6, 4)) is None


def test_a_large_derived_constant_is_lazy_and_known_by_its_recipe():
    calls, source = [], Constant.of(np.ones(10_000, np.float32))

    def doubled(array):
        calls.append(array)
        return 2 * array

    first, same, other = (Constant.derive(recipe, doubled, [source], 40_000) for recipe in ("a", "a", "b"))
    assert first.key == same.key != other.key
    assert not calls
    assert first.array().tolist() == [2] * 10_000
