"""Weights of 2 and 4 bits with a scale for each block, against LiteRT."""

import flatbuffers
import numpy as np
import pytest

import neurun_py
from support.compare import assert_close, assert_equal
from support.peers import run_litert
from support.tflite_builder import NO_ACTIVATION, RELU6, TfliteBuilder

litert = pytest.importorskip("ai_edge_litert.schema_py_generated")

BACKENDS = ("cpu", "acl_like", "reference")


def with_blocks(operator, rows=19, depth=128, block=32, bits=4, **changes):
    """`operator` takes the builder and the weights. Circle's schema has another number for this kind."""
    b, rng = TfliteBuilder(), np.random.default_rng(0)
    weights = b.int4(rng.integers(-8, 8, (rows, depth * bits // 4)), None)
    scales = b.constant((rng.integers(16, 128, (rows, depth // block)) / 2**17).astype(np.float16))
    model = litert.ModelT.InitFromPackedBuf(b.finish(operator(b, weights)), 0)
    if bits == 2:
        vars(model.subgraphs[0].tensors[weights.index]).update(type=litert.TensorType.INT2, shape=[rows, depth])
    parameters = model.subgraphs[0].tensors[weights.index].quantization = litert.QuantizationParametersT()
    parameters.detailsType = litert.QuantizationDetails.BlockwiseQuantization
    parameters.details = litert.BlockwiseQuantizationT()
    vars(parameters.details).update({"scales": scales.index, "zeroPoints": -1, "blockSize": block} | changes)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def layer(shape=(1, 128), activation=NO_ACTIVATION):
    def operator(b, weights):
        bias = np.linspace(-1, 1, weights.shape[0], dtype=np.float32)
        x = b.input(shape, name="x")
        return b.op("FULLY_CONNECTED", x, weights, bias, keepNumDims=True, fusedActivationFunction=activation)

    return operator


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "block", "activation"), [((1, 128), 32, NO_ACTIVATION), ((2, 7, 128), 64, RELU6)], ids=str
)
def test_fully_connected(shape, block, activation, backend):
    """LiteRT rounds each row of the input to 8 bits and the scales to bfloat16, which loses nothing here."""
    x = np.random.default_rng(1).integers(-127, 128, shape).astype(np.float32)
    x[..., :2] = -127, 128
    model = with_blocks(layer(shape, activation), block=block)
    session = neurun_py.load(model, {"backends": [backend]})
    assert_close(session.run(x), run_litert(model, x, "xnnpack"))
    assert "BlockFullyConnected" in session.lir()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (2, 32), (2, 4)])
def test_embedding_lookup(backend, dtype, bits, block):
    def lookup(b, weights):
        return b.op("EMBEDDING_LOOKUP", b.input((3,), "int32"), weights, out=b.tensor((), dtype))

    model, indices = with_blocks(lookup, block=block, bits=bits), np.int32([18, 0, 5])
    assert_equal(neurun_py.load(model, {"backends": [backend]}).run(indices), run_litert(model, indices))


def test_a_layer_of_2_bits_multiplies_the_rows_that_litert_looks_up():
    def lookup(b, weights):
        return b.op("EMBEDDING_LOOKUP", b.input((19,), "int32"), weights, out=b.tensor())

    (rows,) = run_litert(with_blocks(lookup, bits=2), np.arange(19, dtype=np.int32)).values()
    x = np.random.default_rng(1).uniform(-99, 99, (1, 128)).astype(np.float32)
    (result,) = neurun_py.load(with_blocks(layer(), bits=2), {"backends": ["cpu"]}).run(x).values()
    assert_close(result, x @ rows.T + np.linspace(-1, 1, 19, dtype=np.float32))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"zeroPoints": 1}, neurun_py.UnsupportedError, "zero points"),
        ({"blockShape": [1, 32]}, neurun_py.UnsupportedError, "block_shape"),
        ({"block": 8}, neurun_py.UnsupportedError, "multiple of 16"),
        ({"blockSize": 0}, neurun_py.ModelError, "do not divide"),
        ({"blockSize": 48}, neurun_py.ModelError, "do not divide"),
        ({"blockSize": 64}, neurun_py.ModelError, "a constant scale for each block"),
        ({"scales": 99}, neurun_py.ModelError, "no float16 scales"),
    ],
)
def test_what_does_not_fit_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        neurun_py.load(with_blocks(layer(), **changes))


def test_no_other_operator_takes_blocks():
    with pytest.raises(neurun_py.UnsupportedError, match="block quantisation outside"):
        neurun_py.load(with_blocks(lambda b, weights: b.op("DEQUANTIZE", weights, out=b.tensor())))
