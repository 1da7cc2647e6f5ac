"""Reading the file: weights in every storage, and what a damaged or impossible file is told."""

import io
import math
import zipfile

import numpy as np
import pytest
from circle_schema import circle

import neurun_py
from neurun_py import ConfigError, ModelError, NeurunError, UnsupportedError, frontends
from neurun_py.executable import limits
from support.compare import assert_equal
from support.peers import run_litert
from support.random_tflite import random_graph
from support.shared import seeds
from support.tflite_builder import Scale, TfliteBuilder

REFERENCE = {"backends": ["reference"]}


def relu_model(**tensor):
    b = TfliteBuilder()
    return b.finish(b.op("RELU", b.input((2, 3), **tensor)))


def test_weights_are_views_of_the_file_and_keep_their_key():
    b = TfliteBuilder()
    data = b.finish(b.op("ADD", b.input((4096,), name="x"), np.ones(4096, np.float32)))
    model = frontends.read(data)
    first, second = (model.build(frontends.Binding({"x": (4096,)})).nodes[0].inputs[1] for _ in range(2))
    assert np.shares_memory(first.data, np.frombuffer(data, np.uint8))
    assert first.constant.key == second.constant.key


def level(size=0, segments=None, indices=None):
    record = circle.DimensionMetadata.DimensionMetadataT()
    record.denseSize = size
    if segments is not None:
        record.format, record.arraySegmentsType, record.arrayIndicesType = 1, 1, 3
        record.arraySegments, record.arrayIndices = circle.Int32Vector.Int32VectorT(), circle.Uint8Vector.Uint8VectorT()
        record.arraySegments.values, record.arrayIndices.values = segments, indices
    return record


def sparse_model(segments=(0, 2, 3), indices=(0, 2, 1)):
    """A [4, 6] matrix of float16, in blocks of 2 by 2."""
    b = TfliteBuilder()
    weights = b.tensor((4, 6), "float16", data=np.arange(1, 13, dtype=np.float16).tobytes())
    weights.record.sparsity = sparsity = circle.SparsityParameters.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    sparsity.dimMetadata = [level(2), level(segments=list(segments), indices=list(indices)), level(2), level(2)]
    return b.finish(b.op("ADD", b.input((4, 6)), b.op("DEQUANTIZE", b.op("DENSIFY", weights), out=b.tensor())))


def test_block_sparse_float16_weights_are_folded():
    session, x = neurun_py.load(sparse_model(), REFERENCE), np.zeros((4, 6), np.float32)
    assert_equal(session.run(x), run_litert(sparse_model(), x))
    assert [step["op"] for step in session.describe()["steps"]] == ["Add"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"indices": (0, 3, 1)}, "a sparse index is out of range"),
        ({"segments": (0, 4, 3)}, "segments do not fit"),
        ({"segments": (0, 1, 2), "indices": (0, 1)}, "need 8 values, but it has 12"),
    ],
)
def test_damaged_sparse_weights(damage, message):
    with pytest.raises(ModelError, match=f'tensor 0 \\("t0"\\).*{message}'):
        neurun_py.load(sparse_model(**damage))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (Scale(math.nan), "scale nan is not"),
        (Scale(math.inf), "scale inf is not"),
        (Scale([1, 1], axis=1), "2 scales and 2 zero points, but needs 3"),
        (Scale([1, 1, 1], [0, 0], axis=1), "3 scales and 2 zero points"),
        (Scale([1, 1], axis=5), "axis 5 is outside"),
        (Scale(1, 128), "zero point 128 is outside the range of int8"),
    ],
)
@pytest.mark.parametrize("place", ["input", "weights", "output"])
def test_impossible_quantisation_names_the_tensor(scale, message, place):
    b, scales = TfliteBuilder(), dict.fromkeys(["input", "weights", "output"], Scale(1)) | {place: scale}
    x = b.input((3, 3), "int8", scales["input"], "input")
    weights = b.constant(np.ones((3, 3), np.int8), scales["weights"], "weights")
    y = b.op("FULLY_CONNECTED", x, weights, None, out=b.tensor((3, 3), "int8", scales["output"], "output"))
    with pytest.raises(ModelError, match=f'tensor \\d \\("{place}"\\).*{message}'):
        neurun_py.load(b.finish(y))


@pytest.mark.parametrize("scale", [0, -1])
@pytest.mark.parametrize("place", ["input", "output"])
def test_an_activation_needs_a_positive_scale(scale, place):
    test_impossible_quantisation_names_the_tensor(Scale(scale), "is not a positive", place)


@pytest.mark.parametrize("scale", [math.inf, math.nan])
def test_an_impossible_bias_scale(scale):
    b = TfliteBuilder()
    weights, bias = b.constant(np.ones((1, 3), np.int8), Scale(1)), b.constant([0], Scale(scale), "bias")
    with pytest.raises(ModelError, match=r'"bias"\): its scale .* is not a finite'):
        neurun_py.load(b.finish(b.op("FULLY_CONNECTED", b.input((1, 3), "int8", Scale(1)), weights, bias)))


def test_scales_too_far_apart_for_a_multiplier():
    b = TfliteBuilder()
    y = b.op("QUANTIZE", b.input((3,), "int8", Scale(1e20)), out=b.tensor((), "int8", Scale(1e-20)))
    with pytest.raises(ModelError, match=r"node 0 \(QUANTIZE.*no multiplier holds"):
        neurun_py.load(b.finish(y))


def test_all_that_is_lacking_is_listed_at_once():
    b = TfliteBuilder()
    found = b.op("SKIP_GRAM", b.op("Mine\x1b", b.op("LSH_PROJECTION", b.input((3,))), out=b.tensor(name="mask")))
    text = b.op("RESHAPE", found, [1], out=b.tensor(type_name="STRING"))
    with pytest.raises(UnsupportedError) as error:
        neurun_py.load(b.finish(text))
    for part in (
        "LSH_PROJECTION (node 0)",
        r"custom operator Mine\x1b (node 1)",
        'outputs=["mask"]',
        "tensors of string",
    ):
        assert part in str(error.value)


def test_an_unsupported_option_is_listed_beside_an_unknown_operator():
    b = TfliteBuilder()
    x = b.op("Mine", b.input((3,)), out=b.tensor((3,)))
    with pytest.raises(UnsupportedError, match=r"Mine \(node 0\).*activation 5 \(node 1\)"):
        neurun_py.load(b.finish(b.op("ADD", x, x, fusedActivationFunction=5)))


def test_unsupported_options_are_listed_at_once():
    b = TfliteBuilder()
    x = b.op("FULLY_CONNECTED", b.input((1, 3)), np.ones((3, 3), np.float32), None, weightsFormat=1)
    with pytest.raises(UnsupportedError, match=r"shuffled weights \(node 0\).*activation 5 \(node 1\)"):
        neurun_py.load(b.finish(b.op("ADD", x, x, fusedActivationFunction=5)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.op("ADD", x, b.tensor((2,))), "has no data, and no earlier node computes it"),
        (lambda b, x: b.op("ADD", x, b.tensor((2,), data=b"1234")), "has 4 bytes, but float32.2. needs 8"),
        (lambda b, x: b.op("ADD", x, [1.0, 2.0, 3.0]), r"node 0 \(ADD .*do not broadcast"),
        (lambda b, x: b.op("ADD", x), "input 1 is missing"),
        (lambda b, x: b.op("RELU", x, out=x), "already has a value"),
        (lambda b, x: b.op("RELU", x, out=b.tensor((), "int32")), "declared int32, but its inputs give float32"),
        (lambda b, x: b.op("TILE", x, [2**31 - 1]), "larger than the limit"),
        (lambda b, x: b.op("GATHER", b.constant([1.0]), [5]), "index 5 is out of range"),
    ],
)
def test_an_invalid_graph(build, message):
    b = TfliteBuilder()
    with pytest.raises(ModelError, match=message):
        neurun_py.load(b.finish(build(b, b.input((2,)))))


def test_truncation_is_an_error_or_harmless():
    case = random_graph("int8", 0, length=2)
    refused = 0
    for length in range(0, len(case.model), len(case.model) // 150):
        try:
            results = neurun_py.load(case.model[:length], REFERENCE).run(case.feed)
        except ModelError:
            refused += 1
        else:
            assert_equal(results, case.expected)
    assert refused > 140


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_changed_bytes_give_a_plan_or_an_error(dtype):
    refused = 0
    for seed in seeds(4):
        model, rng = np.frombuffer(random_graph(dtype, seed, length=4).model, np.uint8), np.random.default_rng(seed)
        for _ in range(40):
            changed = model.copy()
            changed[rng.integers(8, model.size, 3)] = rng.choice([0, 1, 127, 128, 255], 3)
            try:
                neurun_py.load(changed.tobytes(), REFERENCE)
            except NeurunError:
                refused += 1
    assert refused


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"GIF89a" * 9, "not a .tflite"), (b"version https://git-lfs.github.com", "Git LFS pointer")],
)
def test_a_foreign_file(tmp_path, content, message):
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(ModelError, match=f"m.tflite: .*{message}"):
        frontends.read(tmp_path / "m.tflite")


def test_a_file_that_is_missing_or_too_large(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match="cannot read it: No such file"):
        frontends.read(tmp_path / "m")
    (tmp_path / "m").write_bytes(relu_model())
    monkeypatch.setattr(limits, "MODEL_FILE_BYTES", 100)
    with pytest.raises(ModelError, match="more than the limit of 100"):
        frontends.read(tmp_path / "m")


def test_tensors_without_a_name_of_their_own_get_one():
    b = TfliteBuilder()
    y = b.op("SUB", b.input((1,), name="x"), b.input((1,), name="x"), out=b.tensor(name=""))
    results = neurun_py.load(b.finish(y), REFERENCE).run({"x": np.float32([5]), "x#1": np.float32([3])})
    assert_equal(results, {"tensor#2": np.float32([2])})


def test_an_unknown_output_gets_a_suggestion():
    with pytest.raises(ConfigError, match='did you mean "image"'):
        neurun_py.load(relu_model(name="image"), outputs=["imago"])


def test_packed_labels(caplog):
    packed = io.BytesIO(relu_model())
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr("vocab.txt", "word")
        archive.writestr("labels.txt", "\ufeffcat\r\n\r\ncafé\r\n")
    assert neurun_py.load(packed.getvalue()).labels == ("cat", "", "café")
    assert neurun_py.load(packed.getvalue().replace(b"cat", b"dog")).labels == ()
    assert "labels cannot be read" in caplog.text
