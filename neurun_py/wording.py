"""Amounts and names as the dumps and the commands show them."""

from collections.abc import Sequence


def size(nbytes: int) -> str:
    unit, scale = next(
        (u, s) for u, s in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 0)) if nbytes >= s
    )
    return f"{nbytes / scale:.1f} {unit}" if scale else f"{nbytes} {unit}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if seconds >= 1e-3 else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def shape(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents)) or "scalar"


def shortened(text: str, length: int) -> str:
    """Without its middle: both ends of a node's name tell something."""
    head = length // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"
