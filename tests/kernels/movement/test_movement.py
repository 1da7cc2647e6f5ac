import numpy as np
import pytest

from neurun_py.compiler.program import build_program
from neurun_py.contract import WeightStore
from neurun_py.errors import InputError
from neurun_py.ir import TensorType, ops
from support.ir_graphs import Net
from support.shared import seeds
from support.shared_kernels import check_graph, check_node, guarded_program, node_graph, values

TYPES = ("u1", "f4", "i8", "f2", "?", "c8")


def random_tensor(rng, least=1):
    shape = rng.choice([least, 1, 2, 3, 5, 17, 40], rng.integers(1, 5), p=[0.1, 0.1, 0.2, 0.2, 0.2, 0.1, 0.1])
    return values(*shape.tolist(), dtype=rng.choice(TYPES))


def check_exact(rng, op, *arrays):
    constant = (len(arrays) - 1,) if len(arrays) > 1 and rng.random() < 0.3 else ()
    check_node(op, *arrays, constant=constant, tolerance=0)


@pytest.mark.parametrize("seed", seeds(25))
def test_slices_tiles_and_expansions(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    picks = [range(n)[rng.integers(n) * rng.integers(2) :: rng.choice([1, 1, 1, 2, -1, -3])] for n in x.shape]
    starts, sizes, steps = zip(*[(pick.start, len(pick), pick.step) for pick in picks], strict=True)
    check_exact(rng, ops.Slice(starts=starts, sizes=sizes, steps=steps), x)
    check_exact(rng, ops.Tile(repeats=tuple(rng.integers(1, 4, x.ndim).tolist())), x)
    check_exact(rng, ops.Expand(shape=tuple(19 if n == 1 else n for n in x.shape)), x)


@pytest.mark.parametrize("seed", seeds(25))
def test_joins_and_splits(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axis = int(rng.integers(x.ndim))
    parts = np.split(x, np.sort(rng.integers(x.shape[axis] + 1, size=2)), axis)
    check_exact(rng, ops.Concat(axis=axis), *parts)
    check_exact(rng, ops.Split(axis=axis, sizes=tuple(part.shape[axis] for part in parts)), x)
    check_exact(rng, ops.Pack(axis=int(rng.integers(x.ndim + 1))), x, np.flip(x))
    check_exact(rng, ops.Unpack(axis=axis), x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("seed", seeds(12))
def test_pads(mode, seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng, least=0 if mode == "constant" else 1)
    pads = tuple(map(tuple, rng.choice([0, 0, 1, 2, 11], (x.ndim, 2)).tolist()))
    check_exact(rng, ops.Pad(pads=pads, mode=mode, value=1), x)


@pytest.mark.parametrize("backend", ["cpu", "acl_like"])
@pytest.mark.parametrize("channel_major", [False, True])
def test_depth_and_space(backend, channel_major):
    for op in (ops.DepthToSpace, ops.SpaceToDepth):
        check_node(op(block=2, channel_major=channel_major), values(2, 4, 6, 12), backend=backend, tolerance=0)


def test_contiguous_parts_are_views():
    net = Net()
    first, second = net(ops.Split(axis=1, sizes=(2, 3)), net.reshape(net.input(35), 1, 5, 7))
    steps = check_graph(net.done(first, net(ops.Identity(), second)))
    assert not any(step.step.kernels for step in steps)


@pytest.mark.parametrize("seed", seeds(25))
def test_gathers(seed):
    rng = np.random.default_rng(seed)
    x = random_tensor(rng)
    axis, dtype = int(rng.integers(x.ndim)), rng.choice(["i4", "i8"])
    batch, x = (
        int(rng.integers(axis + 1)),
        x.astype(np.float32 if x.itemsize > 1 else x.dtype) if x.dtype.kind != "c" else x,
    )

    def indices(extents, *shape):
        return np.asarray(rng.integers(-np.array(extents), extents, shape), dtype)

    more = rng.integers(1, 5, rng.integers(3)).tolist()
    check_exact(rng, ops.Gather(axis=axis, batch_dims=batch), x, indices(x.shape[axis], *x.shape[:batch], *more))
    extents = x.shape[batch : axis + 1]
    check_exact(rng, ops.GatherNd(batch_dims=batch), x, indices(extents, *x.shape[:batch], *more, len(extents)))
    shape = [7 if number == axis else max(n - 1, 1) for number, n in enumerate(x.shape)]
    check_exact(rng, ops.GatherElements(axis=axis), x, indices(x.shape[axis], *shape))


def test_scattered_updates_keep_their_order():
    indices = np.int64([[0, 1], [-1, 2], [0, 1], [3, -3]])
    check_node(ops.ScatterNd(), values(4, 3, 5), indices, values(4, 5), tolerance=0)


@pytest.mark.parametrize("seed", seeds(10))
def test_scatters_with_a_reduction(seed):
    rng = np.random.default_rng(seed)
    dtype, reduction = ["f4", "i8"][seed % 2], ["none", "add", "mul", "max", "min"][seed % 5]
    x, settings = (
        values(6, 3, int(rng.choice([1, 7, 70])), dtype=dtype),
        {"reduction": reduction, "skips_outside": True},
    )
    indices = rng.integers(-8, 8, (40, 1))
    check_node(ops.ScatterNd(**settings), x, indices, values(40, *x.shape[1:], dtype=dtype), tolerance=0)
    indices = rng.integers(-4, 4, (5, 9, x.shape[2]))
    check_node(ops.ScatterElements(axis=1, **settings), x, indices, values(*indices.shape, dtype=dtype), tolerance=0)


@pytest.mark.parametrize("columns", [1, 3, 17, 128])
def test_rows_are_reduced_as_they_are_gathered(columns):
    rng, table = np.random.default_rng(0), values(9, columns)
    table[0] = np.inf
    check_node(ops.WeightedGather(), table, rng.integers(-3, 9, (4, 25)), values(4, 25))
    bounds = np.int64([0, 3, 3, 9, -4, -99]), np.int64([3, 3, 20, 5, 99, 2])
    for reduction in ("sum", "mean", "max"):
        check_node(ops.EmbeddingBag(reduction=reduction), table, rng.integers(-8, 9, 30), values(30), *bounds)


@pytest.mark.parametrize(
    ("op", "shape", "others"),
    [
        (ops.ScatterNd(reduction="add"), (1, 1), [values(1, 8)]),
        (ops.ScatterElements(), (1, 1), [values(1, 1)]),
        (ops.WeightedGather(), (1,), [values(1)]),
        (ops.EmbeddingBag(), (1,), [values(1), np.int64([0]), np.int64([1])]),
    ],
)
def test_a_row_beyond_the_last_is_an_error(op, shape, others):
    graph, feed = node_graph(op, values(5, 8), np.full(shape, 5), *others)
    with pytest.raises(InputError, match=r"node 0 .* out of range for an axis of 5"):
        guarded_program(graph).run(feed)


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("op", [ops.Gather(), ops.GatherNd(), ops.GatherElements()])
def test_an_index_out_of_range_is_an_error(op, index):
    graph, feed = node_graph(op, values(5, 8), np.int64([[0], [4], [index]]))
    with pytest.raises(InputError, match=r"node 0 .* out of range for an axis of 5"):
        guarded_program(graph).run(feed)


def test_plans_share_a_gathered_table():
    table, weights, programs = Net().graph.add_constant(values(300, 40)).constant, WeightStore(), []
    for count in (3, 4):
        net = Net()
        x = net.graph.new_operand(TensorType((300, 40), np.dtype(np.float32)), constant=table)
        graph = net.done(net(ops.Gather(), x, net.input(count, dtype=np.int64)))
        programs.append(build_program(graph, {"backends": ["cpu"]}, weights=weights))
    first, second = (program.plan.steps[0].step.kernels[0].x for program in programs)
    assert np.shares_memory(first, second)
