"""Weights that stay narrow in memory: in blocks, or in 16 bits where that is exact."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from neurun_py import InputError, ModelError
from neurun_py.session import inside
from neurun_py.simd.widening import narrowest
from support.compare import assert_close, assert_equal
from support.decoders import MS, as_bfloat16
from support.onnx_builder import REFERENCE, OnnxBuilder
from support.peers import run_onnxruntime

CPU = {"backends": ["cpu"], "threads": 2}


def block_product(b, x, depth, channels, bits, block, zeros=None, **settings):
    blocks = -(-depth // block)
    levels, scales = b.noise(channels, blocks, block * bits // 8, dtype=np.uint8), b.noise(channels, blocks) / 2**bits
    zeros = {
        None: None,
        "packed": b.noise(channels, -(-blocks * bits // 8), dtype=np.uint8),
        "float": b.noise(channels, blocks) + 7,
    }[zeros]
    settings |= {"K": depth, "N": channels, "bits": bits, "block_size": block}
    return b.node(MS + "MatMulNBits", x, levels, scales, zeros, None, b.noise(channels), **settings)


FORMS = [(4, 32, None), (4, 16, "float"), (4, 128, "packed"), (8, 32, "packed"), (8, 64, None), (2, 32, "packed")]


@pytest.mark.parametrize(("rows", "config"), [(1, CPU), (13, CPU), (2, REFERENCE)])
@pytest.mark.parametrize(("bits", "block", "zeros"), FORMS)
def test_blocks(bits, block, zeros, rows, config):
    b = OnnxBuilder()
    b.check(block_product(b, b.input((rows, 300)), 300, 75, bits, block, zeros), config=config)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize(("bits", "block", "zeros"), FORMS)
def test_inputs_that_fit_8_bits_lose_nothing(bits, block, zeros, rows):
    x = np.random.default_rng(0).integers(-127, 128, (rows, 300)).astype(np.float32)
    x[:, ::16], x[:, 128:256] = 127, 0
    x[:, 256:] /= 8
    rounding, exact = OnnxBuilder(), OnnxBuilder()
    outputs = [
        b.Add(block_product(b, b.input(x), 300, 75, bits, block, zeros, accuracy_level=level), b.input((rows, 75)))
        for b, level in ((rounding, 4), (exact, 0))
    ]
    session = rounding.load(outputs[0], config=CPU)
    assert bits == 8 or "int8 inputs" in session.lir(verbose=True)
    assert_close(session.run(exact.feed), run_onnxruntime(exact.model(outputs[1]), exact.feed), 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_rounded_input_that_is_no_number_spoils_its_row_alone(bad):
    b = OnnxBuilder()
    session = b.load(block_product(b, b.input((2, 64), "x"), 64, 8, 4, 32, accuracy_level=4), config=CPU)
    b.feed["x"][0, 40] = bad
    assert np.isfinite(session.run(b.feed)["t0"]).tolist() == [[False] * 8, [True] * 8]


def test_levels_that_do_not_fit_the_sizes_are_refused():
    b = OnnxBuilder()
    inputs = b.input((1, 64)), b.noise(8, 1, 16, dtype=np.uint8), b.noise(8, 2)
    with pytest.raises(ModelError, match="MatMulNBits"):
        b.load(b.node(MS + "MatMulNBits", *inputs, K=64, N=8, bits=4, block_size=32))


def nibbles(b, element, *shape):
    name = f"nibbles{len(b.initializers)}"
    data = b.noise((np.prod(shape) + 1) // 2, dtype=np.uint8).tobytes()
    b.initializers.append(helper.make_tensor(name, element, shape, data, raw=True))
    return name


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("form", ["4", "8", "int4", "uint4", "int4 columns"])
def test_gathering_blocks(form, has_zeros):
    b, settings = OnnxBuilder(opset=21), {"block_size": 16}
    if form in "48":
        settings["bits"] = bits = int(form)
        levels, zeros = b.noise(20, 6 * bits, dtype=np.uint8), b.noise(20, -(-3 * bits // 8), dtype=np.uint8)
    else:
        element = TensorProto.UINT4 if form == "uint4" else TensorProto.INT4
        levels, zeros = nibbles(b, element, 20, 40), nibbles(b, element, 20, 3)
        settings["gather_axis"] = int("columns" in form)
    inputs = levels, b.input(np.int64([[19, 0, -3], [7, 7, 16]])), b.noise(20, 3), zeros if has_zeros else None
    b.check(b.node(MS + "GatherBlockQuantized", *inputs, **settings), config=CPU)


def as_float16(values):
    return values.astype(np.float16).astype(np.float32)


def stored_bytes(session):
    return sum(array.nbytes for array in inside(session).catalog.compiler.weights._arrays.values())


@pytest.mark.parametrize("rounded", [as_bfloat16, as_float16])
def test_16_bit_values_take_half_the_bytes_and_give_the_same_bits(rounded):
    if narrowest(rounded(np.float32([1 / 3]))).itemsize == 4:
        pytest.skip("this processor does not widen float16")
    results, sizes = [], []
    for is_exact in (True, False):
        b = OnnxBuilder()
        weights = rounded(b.noise(256, 300) * np.logspace(-7, 0, 300, dtype=np.float32))
        weights[-1, -1] += 0 if is_exact else 1e-6
        session = b.check(b.MatMul(b.input((9, 256), "x", ["rows", 256]), weights), config=CPU)
        results.append([session.run(b.feed["x"][:rows])["t0"][:, :-1] for rows in (1, 9)])
        sizes.append(stored_bytes(session))
    assert_equal(*results)
    assert sizes[0] < 0.51 * sizes[1]


@pytest.mark.parametrize("rounded", [as_bfloat16, np.asarray])
@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_weights_are_kept_once(is_tied, rounded):
    b = OnnxBuilder()
    table = rounded(b.noise(1001, 72))
    weights = table.T.copy()
    weights[-1, -1] *= 1 if is_tied else 2
    rows = b.Gather(table, b.input(np.int64([0, 63, 64, 936, 959, 960, 1000, -1, -1001]), "ids", ["n"]))
    session = b.check(b.MatMul(rows, weights), rows, config=CPU)
    assert stored_bytes(session) // narrowest(table).nbytes == (1 if is_tied else 2)
    for index in (1001, -1002):
        with pytest.raises(InputError, match="an index is out of range for an axis of 1001"):
            session.run(np.int64([0, index]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["int8", "uint8", "int8 in blocks", "int4 in blocks", "uint4 in blocks"])
def test_dequantised_weights_stay_narrow(form, transposed):
    b, kind, is_blocked = OnnxBuilder(opset=21), form.split()[0], "blocks" in form
    order = -1 if transposed else 1
    shape, blocks = (300, 250)[::order], (10, 250)[::order] if is_blocked else (250,)

    def integers(shape):
        return nibbles(b, getattr(TensorProto, kind.upper()), *shape) if "4" in kind else b.noise(*shape, dtype=kind)

    settings = {"axis": int(transposed), "block_size": 32} if is_blocked else {"axis": int(not transposed)}
    zeros = integers(blocks) if form not in ("int8", "int4 in blocks") else None
    weights, x = b.DequantizeLinear(integers(shape), b.noise(*blocks), zeros, **settings), b.input((1, 300))
    y = b.Gemm(x, weights, b.noise(250), transB=1, alpha=0.5) if transposed else b.MatMul(x, weights)
    assert stored_bytes(b.check(y, config=CPU)) < 300 * 250 * (0.9 if "4" in kind else 1.4)


def test_bfloat16_weights_of_a_file():
    b = OnnxBuilder()
    bits = (b.noise(256, 256).view(np.uint32) >> 16).astype(np.uint16)
    b.initializers.append(helper.make_tensor("w", TensorProto.BFLOAT16, bits.shape, bits.tobytes(), raw=True))
    session = b.check(b.MatMul(b.input((1, 256)), b.Cast("w", to=TensorProto.FLOAT)), config=CPU)
    assert stored_bytes(session) < 1.1 * bits.nbytes


def test_every_finite_float16_is_narrowed_and_nothing_else_is():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    if narrowest(np.float32([1 + 2**-10])).itemsize == 4:
        pytest.skip("this processor does not widen float16")
    assert narrowest(halves.astype(np.float32)).tobytes() == halves.tobytes()
    for other in (2.0**-25, 3 * 2.0**-25, 2.0**-60, 1 + 2**-11, 65536, -65536, np.inf, np.nan):
        assert narrowest(np.append(halves.astype(np.float32), np.float32(other))).dtype == np.float32
