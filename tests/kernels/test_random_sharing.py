"""Random graphs of the operations that alias, overwrite or absorb their neighbours."""

import numpy as np
import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net
from support.shared import seeds
from support.shared_kernels import check_graph


def grow(net, rng, tensors):
    x = tensors[-1 - int(rng.integers(min(len(tensors), 4)))]
    axis = int(rng.integers(len(x.shape)))
    extent = x.shape[axis]
    alike = [other for other in tensors if other.shape == x.shape]
    other = alike[rng.integers(len(alike))]
    first = tuple(1 if number == axis else n for number, n in enumerate(x.shape))
    choices = [
        lambda: net(ops.Sub(), x, other),
        lambda: net(
            ops.Sub(), other, net(ops.Slice(starts=(0,) * len(first), sizes=first, steps=(1,) * len(first)), x)
        ),
        lambda: net(ops.Sub(), x, net(ops.Mean(axes=(axis,), keep_dims=True), other)),
        lambda: net(ops.Concat(axis=axis), x, other) if x.type.size < 4000 else x,
        lambda: net(ops.Split(axis=axis, sizes=(extent // 2, extent - extent // 2)), x) if extent > 1 else x,
        lambda: net.reshape(x, *rng.permutation(x.shape).tolist()),
        lambda: net.transpose(x, rng.permutation(len(x.shape)).tolist()),
        lambda: net(ops.Softmax(axis=axis), x),
        lambda: net(ops.CumSum(axis=axis), x),
        lambda: net(ops.BatchMatMul(transpose_rhs=True), x, other) if x.shape[-2] < 40 else x,
    ]
    results = choices[rng.integers(len(choices))]()
    tensors += results if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("seed", seeds(10))
def test_shared_bytes_never_change_a_result(seed):
    rng, net = np.random.default_rng(seed), Net()
    shape = rng.choice([1, 2, 5, 16, 21], 3).tolist()
    tensors = [net.input(*shape), net.input(*shape)]
    for _ in range(10):
        grow(net, rng, tensors)
    outputs = [x for x in dict.fromkeys(tensors) if not x.consumers or rng.random() < 0.1]
    check_graph(net.done(*outputs), tolerance=1e-3)
