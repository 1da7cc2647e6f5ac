import argparse

import numpy as np
import pytest
from PIL import Image

from neurun_py import InputError, Quantization, TensorSpec
from neurun_py.cli import inputs, labels
from support.commands import DIGITS, neurun
from support.compare import assert_close, assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_litert

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("photo.png")


def spec(*shape, name="x", dtype=np.float32, quantization=None):
    return TensorSpec(name, shape, np.dtype(dtype), quantization)


def feed(words, *specs):
    parser = argparse.ArgumentParser()
    inputs.declare(parser)
    return inputs.Inputs(parser.parse_args(words.split()), specs).only()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 6, 8, 3), RGB[None]),
        ((2, 3, 6, 8), np.stack([RGB.transpose(2, 0, 1)] * 2)),
        (("n", 3, None, "w"), RGB.transpose(2, 0, 1)[None]),
        ((1, 3, 6, None), RGB.transpose(2, 0, 1)[None]),
        ((6, 8, 3), RGB),
        ((3, 6, 8), RGB.transpose(2, 0, 1)),
        ((1, 6, 8), np.asarray(Image.fromarray(RGB).convert("L"))[None]),
        ((1, 4, 5, 3), np.asarray(Image.fromarray(RGB).resize((5, 4), Image.Resampling.BILINEAR))[None]),
    ],
)
def test_an_image_takes_the_order_and_size_of_the_input(shape, expected):
    assert_equal(feed("-i photo.png", spec(*shape))["x"], expected.astype(np.float32))


@pytest.mark.parametrize(
    ("values", "expected", "warns"),
    [
        (np.float32([0, 0.2, 1.001]), [0, 51, 255], False),
        (np.float32([0, 51, 255.3]), [0, 51, 255], False),
        (np.float32([np.nan, 13107, 65535]), [0, 51, 255], False),
        (np.float32([0, 0.2, np.inf]), [0, 51, 255], False),
        (np.int32([0, 51, 255]), [0, 51, 255], False),
        (np.int32([0, 13107, 65535]), [0, 51, 255], False),
        (np.uint16([0, 257, 4095]), [0, 1, 16], True),
        (np.float32([-1, 0.2, 1]), [0, 51, 255], True),
    ],
)
def test_a_deep_tiff_finds_its_white_or_warns(values, expected, warns, caplog):
    Image.fromarray(values[None]).save("deep.tif")
    assert feed("-i deep.tif", spec(1, 1, 3, 1))["x"].ravel().tolist() == expected
    assert ("as white" in caplog.text) == warns


def test_every_mode_gives_the_picture_that_a_viewer_shows():
    grey = np.repeat(GREY[..., None], 3, 2)
    palette = Image.fromarray(RGB).quantize(64)
    clear = np.dstack([RGB, np.where(GREY > 128, 255, 0).astype(np.uint8)])
    turned = Image.Exif()
    turned[0x0112] = 6  # the viewer must turn it clockwise
    stored = {
        "grey.png": (Image.fromarray(GREY), grey),
        "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), grey),
        "float.tif": (Image.fromarray(GREY / np.float32(255)), grey),
        "bits.bmp": (Image.fromarray(GREY > 128), (grey > 128) * 255),
        "palette.gif": (palette, np.asarray(palette.convert("RGB"))),
        "clear.png": (Image.fromarray(clear), np.where(grey > 128, RGB, 255)),
        "print.tif": (Image.fromarray(RGB).convert("CMYK"), RGB),
        "turned.png": (Image.fromarray(np.rot90(RGB)), RGB),
    }
    for name, (image, expected) in stored.items():
        image.save(name, **({"exif": turned} if name == "turned.png" else {}))
        assert_equal(feed(f"-i {name}", spec(1, 6, 8, 3, dtype=np.uint8))["x"][0], expected.astype(np.uint8), name)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--range -1 1", RGB / 127.5 - 1),
        ("--mean 0.5 0.4 0.3 --std 0.25", (RGB / 255 - (0.5, 0.4, 0.3)) * 4),
        ("--bgr --mean 104 117 123", RGB[..., ::-1] - np.array([104.0, 117, 123])),
    ],
)
def test_pixels_take_the_range_that_is_asked_for(words, expected):
    assert_close(feed(f"-i photo.png {words}", spec(6, 8, 3))["x"], expected.astype(np.float32), 1e-6)


def test_a_quantised_input_takes_pixels_as_stored_values_or_quantises_a_range():
    quantised = spec(6, 8, 3, dtype=np.int8, quantization=Quantization((0.02,), (-14,)))
    assert_equal(feed("-i photo.png", quantised)["x"], (RGB - 128.0).astype(np.int8))
    assert_equal(feed("-i photo.png --range 0 2", quantised)["x"], np.rint(RGB / 2.55 - 14).astype(np.int8))


def test_several_inputs_come_by_name_by_order_or_from_one_npz():
    both = {"a": np.ones(2, np.float32), "b=c": np.full(2, 3, np.int64)}
    specs = spec(2, name="a"), spec(2, name="b=c", dtype=np.int64)
    np.save("a.npy", both["a"])
    np.save("b.npy", both["b=c"])
    np.savez("named.npz", **both)
    np.savez("unnamed.npz", *both.values())
    for words in ("b=c=b.npy a=a.npy", "a.npy -i b.npy", "named.npz", "unnamed.npz", "a.npy b=c=3"):
        assert_equal(feed(f"-i {words}", *specs), both, words)
    mistakes = {
        "a=a.npy": 'input "b=c" is not given',
        "a.npy": "say which input",
        "a=1 a=2": "twice",
        "a=1 b=c=0.5": "cannot hold 0.5",
        "a=photo.png": "which is no image",
        "a=1 b=c=1 a.npy": "no input is left",
    }
    for words, message in mistakes.items():
        with pytest.raises(InputError, match=message):
            feed(f"-i {words}", *specs)


def test_a_seed_fills_what_is_not_given():
    specs = spec("batch", "length", name="a"), spec("batch", "length", name="b", dtype=np.int64)
    np.save("a.npy", np.zeros((3, 50), np.float32))
    first, same, other = (feed(f"-i a=a.npy --seed {seed}", *specs)["b"] for seed in (1, 1, 2))
    assert first.shape == (3, 50) and (first == same).all() and (first != other).any()
    with pytest.raises(InputError, match=r"--shape a=\?x\?"):
        feed("", *specs)


@pytest.mark.parametrize("dtype", [">f4", "<f8", "<f2"])
def test_floats_of_any_width_and_order_convert(dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (1, 28, 28, 1)).astype(np.float32)
    np.save("in.npy", np.asfortranarray(pixels.astype(dtype)))
    neurun("run", DIGITS, "-i", "in.npy", "-o", "out.npy")
    assert_close(np.load("out.npy"), run_litert(DIGITS, pixels)["digit"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cat\r\n\r\ncafé, bar \r\n\r\n", ["cat", "", "café, bar"]),
        ("0  cat\n2\tdog\n", ["cat", "", "dog"]),
        ("1: 'dog',\n0: 'cat',", ["cat", "dog"]),
        ("20 km/h\n30 km/h", ["20 km/h", "30 km/h"]),
        ("0\n1\n2", ["0", "1", "2"]),
        ("[PAD]\n[UNK]", ["[PAD]", "[UNK]"]),
        ("[\n]\na\n{", ["[", "]", "a", "{"]),
        ('["cat", "dog"]', ["cat", "dog"]),
        ('{"1": ["n02", "dog"], "0": ["n01", "cat"]}', ["cat", "dog"]),
        ('{"size": 3, "id2label": {"0": "cat"}}', ["cat"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_label_files_come_in_many_forms(tmp_path, text, expected, encoding):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert labels.read(tmp_path / "labels") == expected


@pytest.mark.parametrize("text", ["", "0 cat\n0 dog", '{"0": "cat", "0": "dog"}', '{"cat": 0}'])
def test_a_wrong_label_file_is_refused(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(InputError, match="labels: "):
        labels.read(tmp_path / "labels")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("labels", text) for text in ('[\n"cat",\n"dog",\n]', '{"0": "cat",\n"1": "d', "[cat, dog]", "{0: 'cat'}")],
        ("labels", '["cat"]\n["dog"]'),
        ("labels.json", '"cat",\n"dog"]'),
    ],
)
def test_broken_json_is_not_read_as_lines(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: it is not valid JSON.*line"):
        labels.read(tmp_path / name)


def test_a_background_label_is_dropped_where_the_model_has_no_such_class():
    assert labels.fitted(["background", "cat", "dog"], 2) == ["cat", "dog"]
    assert labels.fitted(["bird", "cat", "dog"], 2) is None


@pytest.mark.parametrize("shape", ["2x5", "a=[2, 5]"])
def test_one_shape_serves_all_inputs_with_the_same_dimensions(tmp_path, shape):
    b = OnnxBuilder()
    y = b.Add(*(b.input((1, 1), name, ["batch", "length"]) for name in "ab"))
    (tmp_path / "m.onnx").write_bytes(b.model(y).SerializeToString())
    assert "float32[2, 5]" in neurun("run", "m.onnx", "--shape", shape, "--backend", "reference")
