"""Walks a large weight so that it takes no memory beside its packed form."""

from collections.abc import Iterator

import numpy as np

from neurun_py.cache.snapshots import release_pages

_PIECE_BYTES, _BYTES_BETWEEN_RELEASES = 128 << 10, 4 << 20


def pieces(array: np.ndarray, unit: int = 1) -> Iterator[slice]:
    """Runs of rows, in multiples of `unit`, that stay in the cache. A mapped file's pages are given back on the way."""
    row_bytes = max(1, array.nbytes // max(1, len(array)))
    step = max(1, _PIECE_BYTES // (row_bytes * unit)) * unit
    between_releases = max(1, _BYTES_BETWEEN_RELEASES // (step * row_bytes))
    for number, start in enumerate(range(0, len(array), step), 1):
        yield slice(start, start + step)
        if number % between_releases == 0:
            release_pages()
