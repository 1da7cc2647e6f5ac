"""Parses a model but for its weights, which stay where they lie in the file's bytes.

Protobuf would copy each weight into its message and again out of it. Skipping them takes one walk over the fields
that lead to `TensorProto.raw_data`; protobuf reads all the rest.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError, Message

from neurun_py.frontends.onnx.messages import pb

# Shape inference reads small tensors, so those stay in the message.
_LARGE_BYTES = 4096
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse_without_weights(data: bytes) -> tuple[pb.ModelProto, dict[int, memoryview]]:
    """The model, and the raw data that it lacks, by the position of each initializer in the main graph."""
    model = pb.ModelProto()
    weights = {}
    for graph in _merge_except(model, memoryview(data), pb.ModelProto.GRAPH_FIELD_NUMBER):
        for tensor in _merge_except(model.graph, graph, pb.GraphProto.INITIALIZER_FIELD_NUMBER):
            for raw in _merge_except(model.graph.initializer.add(), tensor, pb.TensorProto.RAW_DATA_FIELD_NUMBER):
                weights[len(model.graph.initializer) - 1] = raw
    return model, weights


def _merge_except(message: Message, data: memoryview, field: int) -> Iterator[memoryview]:
    """Read `data` into `message`, in order, but yield the content of each large `field` instead."""
    merged = position = 0
    while position < len(data):
        start = position
        tag, position = _varint(data, position)
        if tag & 7 == _VARINT:
            _, position = _varint(data, position)
        elif tag & 7 == _LENGTH_PREFIXED:
            length, content = _varint(data, position)
            position = content + length
            if tag >> 3 == field and length > _LARGE_BYTES and position <= len(data):
                message.MergeFromString(bytes(data[merged:start]))
                merged = position
                yield data[content:position]
        else:
            position += _FIXED_WIDTHS.get(tag & 7, len(data))
    message.MergeFromString(bytes(data[merged:]))


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while position < len(data) and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError("a number is cut short")
