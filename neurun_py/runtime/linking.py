"""Kernels made callable: machine code, and parameter blocks with every address and size filled in."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.executable.formulas import Table
from neurun_py.ir.symbolic import Dim, OpenTable, Real, Tape
from neurun_py.runtime.loop import loop_forms
from neurun_py.simd import Buffer, Kernel, aligned, cache, round_up
from neurun_py.simd.block import Form, Nested, flatten, walk
from neurun_py.simd.kernel import ALIGNMENT, SLACK, Capacity, Words

# Calls through this type release the GIL.
_STEP = ctypes.CFUNCTYPE(ctypes.c_int64)
# They are converted once, which would otherwise be a third of each call.
NO_SLOTS = np.zeros(0, np.int64)
_STEP_ARGUMENTS = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class Linker:
    """All parameters of some calls as one array of words, and which of those each workspace fills in.

    The array begins with a row for each call: its function, its parameters and its parts.
    """

    def __init__(
        self,
        calls: Sequence[tuple[Form, list[Any], int]],
        homes: Mapping[Hashable, tuple[int, int]],
        tape: Tape | None = None,
        threads: int = 1,
    ) -> None:
        forms = [form for form, _, _ in calls]
        forms += [word.form for _, words, _ in calls for word in walk(words) if type(word) is Nested]
        if threads > 1 and forms:  # so that they too are compiled in parallel
            forms += loop_forms()
        self._functions = dict(zip(forms, cache.addresses(forms, threads), strict=True))
        self._homes, self._tape = homes, tape
        self._kept = calls  # the arrays that words point to
        self._words: list[int] = []
        self._pointers: list[int] = []  # the places of words that count bytes from the array's own start
        # Pairs of a word's place and a number: that of a block of the arena, or of a slot of the tape.
        self._pairs: dict[type, list[tuple[int, int]]] = {Buffer: [], Dim: [], Table: []}
        self._open_tables: dict[int, tuple[int, Table]] = {}  # by their ids, each with its number
        self._capacities: dict[Hashable, list[int]] = {}  # the places of each operand's `Capacity`
        self._append([word for form, words, parts in calls for word in (self._functions[form], Words(words), parts)])
        self._template, self._relative = np.array(self._words, np.int64), np.array(self._pointers, np.intp)
        self._buffers, self._dims, self._tables = (
            np.array(self._pairs[kind], np.intp).reshape(-1, 2).T for kind in (Buffer, Dim, Table)
        )

    def new_words(self) -> np.ndarray:
        return aligned(self._template)

    def fill(self, words: np.ndarray, starts: Sequence[int], values: np.ndarray = NO_SLOTS) -> object:
        """Bind `new_words` to where the blocks start and to a run of the tape. Keep the result while they are used."""
        return self.fill_sizes(words, self.fill_starts(words, starts), values)

    def fill_starts(self, words: np.ndarray, starts: Sequence[int]) -> np.ndarray:
        """The first half of `fill`, which holds until the blocks move. It gives what the second half needs."""
        words[:] = self._template
        words[self._buffers[0]] += np.array(starts, np.int64)[self._buffers[1]]
        words[self._relative] += address_of(words)
        return words[self._dims[0]]

    def fill_sizes(self, words: np.ndarray, bases: np.ndarray, values: np.ndarray) -> object:
        words[self._dims[0]] = bases + values[self._dims[1]]
        if not self._open_tables:
            return None
        # One string of bytes holds all tables, and the slack that kernels may read.
        filled = [table.fill(values) for _, table in self._open_tables.values()]
        tables = [each.tobytes().ljust(round_up(each.nbytes, 16), b"\0") for each in filled]
        joined = np.frombuffer(b"".join([bytes(SLACK), *tables, bytes(SLACK)]), np.uint8)
        addresses = list(itertools.accumulate(map(len, tables), initial=address_of(joined) + SLACK))
        words[self._tables[0]] = np.array(addresses, np.int64)[self._tables[1]]
        return joined

    def places_of(self, blocks: Sequence[int], owners: Sequence[Hashable]) -> np.ndarray:
        """Pairs of a word's place and a number: of the block that it points into, or after those of its `Capacity`."""
        numbers = {block: number for number, block in enumerate(blocks)}
        pairs = [(place, numbers[block]) for place, block in self._pairs[Buffer] if block in numbers]
        for number, owner in enumerate(owners, len(blocks)):
            pairs += [(place, number) for place in self._capacities.get(owner, ())]
        return np.array(pairs, np.intp).reshape(-1, 2).T

    def _append(self, words: Sequence[Any]) -> int:
        start = len(self._words)
        self._words += words
        for place, word in enumerate(words, start):
            if type(word) is not int:
                self._words[place] = self._resolved(place, word)
        return start

    def _resolved(self, place: int, word: Any) -> int:
        if isinstance(word, Nested | Words):
            self._pointers.append(place)
            return 8 * self._append([self._functions[word.form], *word.words] if isinstance(word, Nested) else word)
        if isinstance(word, Capacity):
            self._capacities.setdefault(word.owner, []).append(place)
            word = word.owner.shape[-2]
        if isinstance(word, Buffer):
            block, within = self._homes[word.owner]
            self._pairs[Buffer].append((place, block))
            word = within + word.offset
        if isinstance(word, Dim | Real):
            assert self._tape is not None
            self._pairs[Dim].append(
                (place, self._tape.slot(word) if type(word) is Dim else self._tape.float_word(word))
            )
            return 0
        if isinstance(word, OpenTable):
            assert self._tape is not None
            table = self._tape.table(word)
            number, _ = self._open_tables.setdefault(id(table), (len(self._open_tables), table))
            self._pairs[Table].append((place, number))
            return 0
        if not isinstance(word, np.ndarray):
            return int(word)
        address = address_of(word)
        if word.size and (address % ALIGNMENT or not word.flags.c_contiguous):
            raise TypeError("a kernel takes only arrays from `aligned` or a WeightStore")
        return address


def callable_of(kernel: Kernel, worker: int = 0) -> Callable[[], int]:
    """A kernel that uses no arena, as a Python function. Its `addresses` let compiled code make the same call."""
    own: list[Any] = []
    linker = Linker([(flatten(kernel, own), own, 1)], {})
    linker.fill(words := linker.new_words(), ())
    function, block = words[:2].tolist()
    arguments = [kind.from_param(value) for kind, value in zip(_STEP_ARGUMENTS, (block, 0, worker, 1), strict=True)]
    call = functools.partial(_STEP(function), *arguments)
    call.keeps_alive, call.addresses = (linker, words), (function, block)  # type: ignore[attr-defined]
    return call
