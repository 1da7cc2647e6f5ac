"""Constant data, with an identity that survives from one plan of a model to the next."""

import hashlib
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

# Below this size a value is computed at once and known by its content.
SMALL_BYTES = 8192
LONGEST_LAZY_CHAIN = 8

# Small derived constants that some graph still holds: the plan for the next shape asks for the same ones.
_small: "weakref.WeakValueDictionary[bytes, Constant]" = weakref.WeakValueDictionary()


class Constant:
    """Equal keys mean equal values, so packed weights are cached by `key`.

    A large derived constant is computed on each call of `array` and never kept. So a folded weight takes no
    memory beside its packed form, and costs no time at all where that form is already cached.
    """

    __slots__ = ("__weakref__", "_compute", "_depth", "key")

    def __init__(self, key: bytes, compute: Callable[[], np.ndarray], depth: int = 0) -> None:
        self.key = key
        self._compute = compute
        self._depth = depth

    @staticmethod
    def of(array: np.ndarray) -> "Constant":
        """Wrap an array, which nobody may change afterwards."""
        if array.nbytes > SMALL_BYTES:
            return Constant(os.urandom(16), lambda: array)
        return Constant(_digest(f"{array.dtype.str}{array.shape}".encode(), array.tobytes()), lambda: array)

    @staticmethod
    def derive(
        recipe: str, compute: Callable[..., np.ndarray], sources: Sequence["Constant"], nbytes: int
    ) -> "Constant":
        """`compute(*arrays of sources)`, about `nbytes` large. `recipe` spells out all else that it depends on."""
        sources = tuple(sources)

        def value() -> np.ndarray:
            return np.asarray(compute(*[source.array() for source in sources]))

        key = _digest(recipe.encode(), *[source.key for source in sources])
        if nbytes <= SMALL_BYTES:
            return _small.get(key) or _small.setdefault(key, Constant.of(value()))
        depth = 1 + sum(source._depth for source in sources)
        if depth <= LONGEST_LAZY_CHAIN:
            return Constant(key, value, depth)
        kept = value()
        return Constant(key, lambda: kept)

    def array(self) -> np.ndarray:
        """The value: possibly strided and read-only, and never to be written to."""
        return self._compute()


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).digest()
