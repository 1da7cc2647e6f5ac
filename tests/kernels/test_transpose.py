import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest

from neurun_py.ir import ops
from neurun_py.session import inside
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder
from support.shared import seeds
from support.shared_kernels import check_node, values


def check_transpose(shape, permutation, dtype=np.float32, **options):
    return check_node(ops.Transpose(permutation=permutation), values(*shape, dtype=dtype), tolerance=0, **options)


@pytest.mark.parametrize("channels", [2, 3, 5, 7, 12, 19, 300])
@pytest.mark.parametrize("to_planes", [True, False])
def test_images_of_few_and_many_channels(channels, to_planes):
    if to_planes:
        check_transpose((2, 19, 23, channels), (0, 3, 1, 2))
    else:
        check_transpose((2, channels, 19, 23), (0, 2, 3, 1))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.int64, np.complex64])
@pytest.mark.parametrize("shape", [(70, 3), (3, 70), (37, 45), (7, 40)])
def test_every_element_size(dtype, shape):
    check_transpose(shape, (1, 0), dtype)


@pytest.mark.parametrize("permutation", list(itertools.permutations(range(4))))
def test_every_permutation_of_four_axes(permutation):
    check_transpose((9, 8, 9, 16), permutation)


@pytest.mark.parametrize("seed", seeds(6))
def test_random_ranks_and_shapes(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(2, 7))
    shape = rng.choice([1, 2, 3, 5, 6, 17, 21, 40][: 10 - rank], rank).tolist()
    check_transpose(shape, tuple(rng.permutation(rank).tolist()), rng.choice(["float32", "uint8", "int16", "int64"]))


def test_a_constant_is_transposed():
    check_transpose((9, 16), (1, 0), constant=(0,))
    check_transpose((1, 16), (1, 0), constant=(0,))


def test_moving_only_axes_of_one_element_runs_no_kernel():
    (step,) = check_transpose((1, 5, 1, 7), (2, 1, 3, 0))
    assert not step.step.kernels


@pytest.mark.skipif(os.name == "nt", reason="it protects pages by mprotect")
@pytest.mark.parametrize("shape", [(3, 512, 128), (256, 256, 3), (128, 128, 8), (256, 128, 5)])
def test_a_large_input_is_read_where_it_lies_and_never_beyond(shape):
    b, page = OnnxBuilder(), mmap.PAGESIZE
    session = b.check(b.Transpose(b.input(shape, "x"), perm=[1, 2, 0] if shape[0] == 3 else [2, 0, 1]), config=None)
    memory = np.frombuffer(mmap.mmap(-1, b.feed["x"].nbytes + 2 * page), np.uint8)
    x = memory[page:-page].view(np.float32).reshape(shape)
    x[...] = b.feed["x"]
    for fence in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    for given in (x, np.asfortranarray(x), x.astype(np.float64)):
        assert_equal(session.run(given), session.run(b.feed))
    assert bool(inside(session).plans.latest.plan.executable.outside) == (shape[2] != 5)
