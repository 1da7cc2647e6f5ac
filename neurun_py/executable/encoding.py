"""Records as bytes: a header, JSON that describes them, and their arrays. docs/executables.md has the format."""

import json
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from neurun_py.executable import controls, formulas, interface, records, shipped, specs, targets
from neurun_py.executable.arrays import as_bytes
from neurun_py.executable.calling import ALIGNMENT, SLACK
from neurun_py.executable.records import Lazy
from neurun_py.executable.tuples import Record

MAGIC = b"\x89NEURUN\n"
VERSION = 1
# The magic, the version, the checksums of the JSON and of the arrays, and the lengths of the JSON and of all.
_HEADER = struct.Struct("<8sQIIQQ")
HEADER_BYTES = _HEADER.size
_TUPLES = (
    *(controls.Body, controls.Branch, controls.Loop, controls.Scanned, formulas.Formulas, formulas.Table),
    *(records.Code, records.Executable, records.Input, records.Output, records.OutputGroup, records.Outside),
    *(records.Place, records.Range, records.Report, records.Step, records.StepFacts, records.View, records.Words),
    *(interface.Interface, shipped.Build, shipped.Contents, shipped.Listed, targets.Processor),
)
_RECORDS = {kind.__name__: kind for kind in (*_TUPLES, specs.Quantization, specs.TensorSpec)}


class Unreadable(Exception):
    """The bytes are not what `encode` gave. The message says how."""


class OtherVersion(Unreadable):
    pass


class Header(Record):
    text_checksum: int
    arrays_checksum: int
    text_bytes: int
    nbytes: int

    @property
    def arrays_start(self) -> int:
        return _HEADER.size + self.text_bytes


def encode(value: Any, label: bytes = b"", merges: bool = False) -> list[Any]:
    """Pieces of bytes, to be written in turn. They decode only with the same `label`.

    With `merges`, equal arrays are written once. Without, only one that is used twice is.
    """
    writer = _Writer(merges)
    text = writer.text(value)
    text += b" " * (-(_HEADER.size + len(text)) % ALIGNMENT)
    arrays = [*writer.pieces, bytes(SLACK)]
    nbytes = _HEADER.size + len(text) + writer.end + SLACK
    header = Header(zlib.crc32(text, zlib.crc32(label)), _checksum(arrays), len(text), nbytes)
    return [_HEADER.pack(MAGIC, VERSION, *header), text, *arrays]


def decode(content: np.ndarray, label: bytes = b"", checks_arrays: bool = True) -> Any:
    """From aligned bytes, of which the arrays are views."""
    header = _header(content[: _HEADER.size].tobytes())
    check_length(len(content), header.nbytes)
    text, arrays = content[_HEADER.size : _HEADER.size + header.text_bytes], content[header.arrays_start :]
    if zlib.crc32(text.data, zlib.crc32(label)) != header.text_checksum:
        raise Unreadable("it is damaged")
    if checks_arrays and _checksum([arrays]) != header.arrays_checksum:
        raise Unreadable("it is damaged")
    return _Reader(arrays).value(text.tobytes())


def stated_length(start: bytes) -> int:
    """Of encoded bytes that begin so."""
    return _header(start).nbytes


def check_length(nbytes: int, stated: int) -> None:
    if nbytes != stated:
        raise Unreadable(f"it is {'cut short' if nbytes < stated else 'damaged'}: it has {nbytes} bytes, not {stated}")


def _header(start: bytes) -> Header:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise Unreadable("it is not a compiled model; `neurun compile` makes one, and `load` reads other models")
    if len(start) < _HEADER.size:
        raise Unreadable("it is cut short")
    _, version, *fields = _HEADER.unpack(start)
    if version != VERSION:
        raise OtherVersion(f"it has version {version} of the format, and this release reads version {VERSION}")
    return Header(*fields)


def _checksum(pieces: Iterable[Any]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


class _Writer:
    """A tuple is a JSON array. Anything else that JSON lacks is an object of one member, named for its kind."""

    def __init__(self, merges: bool) -> None:
        self._merges = merges
        self.pieces: list[Any] = [bytes(SLACK)]
        self.end = SLACK
        self._offsets: dict[int, tuple[int, np.ndarray]] = {}  # by identity, with the array that keeps that unique
        self._by_content: dict[bytes, int] = {}

    def text(self, value: Any) -> bytes:
        return json.dumps(self._plain(value), separators=(",", ":")).encode()

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (int, str, bool, float):
            return value
        if kind in (tuple, list):
            return [self._plain(item) for item in value]
        if _RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: [self._plain(getattr(value, field)) for field in kind.__match_args__]}
        if isinstance(value, np.ndarray):
            return {"array": [value.dtype.str, value.shape, self._offset(value)]}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.dtype):
            return {"dtype": [value.str]}
        if isinstance(value, Mapping):
            return {"map": [self._plain(item) for item in value.items()]}
        if kind is frozenset:
            return {"set": sorted(value)}
        if isinstance(value, Lazy):
            return {"lazy": [self._plain(np.frombuffer(zlib.compress(self.text(value.get()), 1), np.uint8))]}
        raise TypeError(f"an executable cannot hold a {kind.__name__}")

    def _offset(self, array: np.ndarray) -> int:
        """Each array's neighbours serve as its slack."""
        if id(array) not in self._offsets:
            content, offset = as_bytes(array), self.end
            if self._merges:
                import hashlib  # a process that only reads is spared OpenSSL

                offset = self._by_content.setdefault(
                    hashlib.sha256(content.data).digest() if content.size else b"", offset
                )
            if offset == self.end:
                self.pieces += [content, bytes(-array.nbytes % ALIGNMENT)]
                self.end = _aligned(self.end + array.nbytes)
            self._offsets[id(array)] = offset, array
        return self._offsets[id(array)][0]


class _Reader:
    def __init__(self, arrays: np.ndarray) -> None:
        self._arrays = arrays

    def value(self, text: bytes) -> Any:
        return _with_tuples([json.loads(text, object_hook=self._object)])[0]

    def _object(self, member: dict[str, list[Any]]) -> Any:
        ((kind, fields),) = member.items()
        if kind == "dtype":
            return np.dtype(*fields)
        if kind == "array":
            dtype, shape, offset = fields
            return np.ndarray(shape, dtype, self._arrays, offset)
        if kind == "lazy":
            return Lazy(lambda: self.value(zlib.decompress(*fields)))
        if kind in ("map", "set"):
            return (dict if kind == "map" else frozenset)(_with_tuples(fields))
        return _RECORDS[kind](*_with_tuples(fields))


def _with_tuples(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_with_tuples(item) if type(item) is list else item for item in items])
