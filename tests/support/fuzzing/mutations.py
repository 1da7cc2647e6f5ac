"""Damage to a valid file: blind, and aimed at the numbers and names that give it its structure."""

import math
import re
from dataclasses import replace

import numpy as np
import onnx

from support.fuzzing.case import CONFIG, MODEL

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 16, 127, 128, 255, 256, 1000, 65535, 1 << 20, (1 << 31) - 1, -(1 << 31)]
WIDE_INTEGERS = [*INTEGERS, 1 << 31, 1 << 40, (1 << 63) - 1, -(1 << 63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-42, 1e-20, 1e20, 3.4e38, math.inf, -math.inf, math.nan]
WORDS = [
    *b"""null ~ true off -1 0 1.5 1e999 .nan 0x10 1_0 1:30 2001-13-45 "" '' [] {} [[1]] {a:b} &a *a *numpy << ? | >-
    !!binary !!set !!int !!float !!timestamp !!python/object:os.getcwd % @ ` - --- ... # : , ; = \\ "\\ud800" "\\0"
    ../m.tflite /m.tflite metadata . cpu reference version nodes models [a-""".split(),
    *(b"\0", b"\x1b[2J", b"\xff\xfe", b"\xc2\xb2", b"\t", b"\r", b"\n", b"9" * 5000, b"[" * 5000, b"a" * 5000),
]


def _pick(rng, items):
    return items[rng.integers(len(items))]


def _another(rng, value, choices=INTEGERS):
    return _pick(rng, choices) if rng.random() < 0.5 else value + _pick(rng, [-2, -1, 1, 2])


def blind(rng, data):
    at, length = int(rng.integers(len(data) + 1)), int(rng.integers(1, 9))
    source = int(rng.integers(len(data) + 1))
    edits = [
        rng.bytes(1) + data[at + 1 :],
        bytes(byte ^ 1 << length - 1 for byte in data[at : at + 1]) + data[at + 1 :],
        data[source : source + length] + data[at + length :],
        data[at + length :],
        rng.bytes(length) + data[at:],
        b"",
    ]
    return data[:at] + edits[rng.choice(len(edits), p=[0.3, 0.3, 0.2, 0.08, 0.06, 0.06])]


def in_flatbuffer(rng, data):
    """Small words are shapes, indices, options, lengths and offsets. Floats far below 1 are often scales."""
    words = np.frombuffer(data, "<i4", len(data) // 4).copy()
    choice, floats = rng.random(), words.view("<f4")
    with np.errstate(invalid="ignore"):
        places = np.flatnonzero((floats > 1e-7) & (floats < 0.1) if choice < 0.1 else (words >= -2) & (words < 32))
    if choice > 0.8 or not len(places):
        return blind(rng, data)
    at = _pick(rng, places)
    if choice < 0.1:
        floats[at] = _pick(rng, FLOATS)
    else:
        words[at] = _another(rng, int(words[at]))
    return words.tobytes() + data[words.nbytes :]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(child)


def _changed(rng, field, value, fields):
    if isinstance(value, float):
        return _pick(rng, FLOATS)
    if isinstance(value, int):
        return _another(rng, value, WIDE_INTEGERS)
    if field.name == "raw_data" and len(value) % 8 == 0 < len(value):
        at = 8 * int(rng.integers(len(value) // 8))
        number = _another(rng, int.from_bytes(value[at : at + 8], "little", signed=True), WIDE_INTEGERS)
        return value[:at] + (number % (1 << 64)).to_bytes(8, "little") + value[at + 8 :]
    if field.name == "op_type":
        return _pick(rng, sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    if isinstance(value, bytes):
        return blind(rng, value)
    return _pick(rng, ["", "\x1b[2J", *[other for _, _, other in fields if isinstance(other, str)]])


def in_protobuf(rng, data):
    try:
        model = onnx.load_from_string(data)
    except Exception:
        return blind(rng, data)
    fields = list(_fields(model))
    numeric = [each for each in fields if each[1].type != each[1].TYPE_STRING and not each[1].message_type]
    choice = rng.random()
    if choice > 0.85 or not numeric:
        return blind(rng, data)
    message, field, value = _pick(rng, numeric if choice < 0.5 else fields)
    is_list = hasattr(value, "append")
    try:
        if is_list and (field.message_type or rng.random() < 0.3):
            value.pop(int(rng.integers(len(value)))) if rng.random() < 0.5 else value.append(_pick(rng, value))
        elif is_list:
            at = int(rng.integers(len(value)))
            value[at] = _changed(rng, field, value[at], fields)
        elif field.message_type:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _changed(rng, field, value, fields))
    except (ValueError, TypeError):  # the field cannot hold that value
        return blind(rng, data)
    return model.SerializeToString()


def in_text(rng, data):
    choice = rng.random()
    pieces = re.findall(rb"[\w.-]+|.", data, re.DOTALL) if choice < 0.7 else data.splitlines(keepends=True)
    if choice > 0.85 or not pieces:
        return blind(rng, data)
    at = int(rng.integers(len(pieces)))
    new = _pick(rng, WORDS if choice < 0.55 else pieces)
    pieces[at] = _pick(rng, [new, new, b"", new + pieces[at], new + b" " + pieces[at]])
    return b"".join(pieces)


_MUTATIONS = {
    **dict.fromkeys(("tflite", "tflite-state", "tflite-composed", "tflite-corpus", "circle", "tosa"), in_flatbuffer),
    **dict.fromkeys(("onnx", "onnx-suite", "onnx-composed", "onnx-bags", "onnx-decoder", "onnx-corpus"), in_protobuf),
    "nnpackage": blind,
}


def mutated(case, format, rng):
    name = CONFIG if CONFIG in case.files else _pick(rng, [name for name in case.files if not name.endswith(".tflite")])
    mutate, data = _MUTATIONS[format] if name == MODEL else in_text, case.files[name]
    for _ in range(_pick(rng, [1, 1, 1, 2, 3])):
        data = mutate(rng, data)
    return replace(case, files=case.files | {name: data})
