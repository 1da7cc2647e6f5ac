"""What a valid model needs and neurun-py lacks, gathered into one error."""

from collections.abc import Callable, Iterable
from typing import Any

from neurun_py.errors import UnsupportedError, printable

_MOST_LISTED = 200  # more kinds than a real model has
# What to do about the types that stay out.
STRINGS = "; process the text in Python, and export the model from the numbers on"
_SMALL_FLOATS = "; export the model with float16 or with 8-bit integers instead"


def advice_on(type_name: str) -> str:
    """What follows the refusal of an element type."""
    return (
        STRINGS
        if type_name == "string"
        else _SMALL_FLOATS
        if type_name.startswith(("float8", "float6", "float4"))
        else ""
    )


class Unsupported(Exception):
    """Raised by a converter. The importer that catches it names the file and the node."""


class MissingFeatures:
    """Each feature once, with the places that need it. `describe(feature, places)` words one entry."""

    def __init__(self, origin: str, describe: Callable[[str, list[Any]], str], multiline: bool = False) -> None:
        self._origin = origin
        self._describe = describe
        self._multiline = multiline
        self._places: dict[tuple[str, str], dict[object, None]] = {}

    def add(self, feature: str | None, place: object, group: str = "") -> None:
        """Note a feature, unless it is empty. Places of different groups get separate entries."""
        if feature:
            self._places.setdefault((feature, group), {})[place] = None

    def places(self) -> set[object]:
        return {place for places in self._places.values() for place in places}

    def raise_any(self) -> None:
        entries = [self._describe(feature, list(places)) for (feature, _), places in self._places.items()]
        if len(entries) > _MOST_LISTED:
            entries[_MOST_LISTED:] = [f"and {len(entries) - _MOST_LISTED} more"]
        if entries and self._multiline:
            separator = "\n  " if len(entries) > 1 else " "
            raise UnsupportedError(separator.join([f"{self._origin}:", *entries]))
        if entries:
            raise UnsupportedError(f"{self._origin}: it needs what neurun-py lacks: {'; '.join(entries)}")


def outputs_option(names: Iterable[str]) -> str:
    """The argument of `load` that cuts a graph at these tensors."""
    quoted = ", ".join(f'"{printable(name)}"' for name in names)
    return f"outputs=[{quoted}]"
