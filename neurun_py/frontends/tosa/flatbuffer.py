"""Flatbuffer tables by field number, with every offset checked."""

import struct
from typing import Any

import numpy as np


class Damaged(Exception):
    """What is wrong with the bytes."""


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        # Tables may share a vector, so a small file could otherwise make us read a long one without end.
        self._budget = 16 * len(data) + (1 << 16)

    def spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise Damaged("it describes far more than it holds")

    def _require_inside(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.data):
            raise Damaged("it points outside itself")

    def number(self, format: str, position: int) -> Any:
        self._require_inside(position, struct.calcsize(format))
        return struct.unpack_from(format, self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + self.number("<I", position)

    def array(self, dtype: str, position: int, count: int) -> np.ndarray:
        self._require_inside(position, count * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, count, position)

    def vector(self, dtype: str, position: int) -> np.ndarray:
        return self.array(dtype, position + 4, self.number("<I", position))

    def text(self, position: int) -> str:
        characters = self.vector("u1", position)
        self.spend(characters.size)
        return characters.tobytes().decode(errors="replace")

    def root(self) -> "Table":
        return Table(self, self.follow(0))


class Table:
    """An absent field reads as its default: zero, or nothing."""

    def __init__(self, buffer: Buffer, position: int) -> None:
        self._buffer, self._position = buffer, position
        self._layout = position - buffer.number("<i", position)
        self._layout_bytes = buffer.number("<H", self._layout)

    def _field(self, number: int) -> int | None:
        entry = 4 + 2 * number
        offset = self._buffer.number("<H", self._layout + entry) if entry + 2 <= self._layout_bytes else 0
        return self._position + offset if offset else None

    def _target(self, number: int) -> int | None:
        field = self._field(number)
        return None if field is None else self._buffer.follow(field)

    def _targets(self, number: int) -> list[int]:
        if (target := self._target(number)) is None:
            return []
        offsets = self._buffer.vector("<u4", target)
        self._buffer.spend(16 * offsets.size)
        return [target + 4 + 4 * index + offset for index, offset in enumerate(offsets.tolist())]

    def number(self, field: int, format: str, default: int = 0) -> int:
        position = self._field(field)
        return default if position is None else self._buffer.number(format, position)

    def table(self, field: int) -> "Table | None":
        target = self._target(field)
        return None if target is None else Table(self._buffer, target)

    def tables(self, field: int) -> list["Table"]:
        return [Table(self._buffer, target) for target in self._targets(field)]

    def text(self, field: int) -> str:
        target = self._target(field)
        return "" if target is None else self._buffer.text(target)

    def texts(self, field: int) -> list[str]:
        return [self._buffer.text(target) for target in self._targets(field)]

    def bytes(self, field: int) -> np.ndarray:
        """A view, which costs nothing however long it is."""
        target = self._target(field)
        return np.empty(0, np.uint8) if target is None else self._buffer.vector("u1", target)

    def integers(self, field: int) -> tuple[int, ...]:
        if (target := self._target(field)) is None:
            return ()
        values = self._buffer.vector("<i4", target)
        self._buffer.spend(values.size)
        return tuple(values.tolist())
