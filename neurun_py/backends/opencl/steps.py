"""A step: some launches whose parameters are worked out once, and whose buffers are found in each run."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends import WeightStore
from neurun_py.backends.opencl.driver import check_process, cl
from neurun_py.backends.opencl.memory import Block, Check, Pool, Tensor
from neurun_py.backends.opencl.programs import Source
from neurun_py.backends.opencl.tiles import Tiles
from neurun_py.ir import Operand, TensorType
from neurun_py.ir.arithmetic import ceil_div

# A buffer while a step is built: a constant's block, or the number of a slot that each run fills.
Buffer = Block | int


class _Launch(NamedTuple):
    kernel: Any
    arguments: Sequence[Any]  # the parameters, and then buffers and Nones
    slots: Sequence[tuple[int, int]]  # the index of an argument that a run supplies, and its slot
    work: tuple[int, int]
    group: tuple[int, int]


@dataclass(frozen=True)
class Step:
    """Its slots are the inputs, then one for each of `sizes`."""

    pool: Pool
    sizes: Sequence[int | str]  # bytes, or for a flag the problem that it stands for
    launches: Sequence[_Launch]
    results: Sequence[tuple[int, TensorType]]
    flushes: bool

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pool, checks = self.pool, inputs[0].checks if inputs else ()
        for x in inputs[1:]:
            if x.checks:
                checks = tuple(dict.fromkeys(checks + x.checks))
        if not inputs:
            check_process()
        blocks = [x.block for x in inputs]
        with pool.lock:
            try:
                for size in self.sizes:
                    if isinstance(size, str):
                        checks += (Check(pool.new_flag(), size),)
                        blocks.append(Block(checks[-1].flag, 0, users=0))  # it never enters the pool
                    else:
                        blocks.append(pool.take(size))
                for kernel, arguments, slots, work, group in self.launches:
                    given = list(arguments)
                    for index, slot in slots:
                        given[index] = blocks[slot].buffer
                    kernel.set_args(*given)
                    cl.enqueue_nd_range_kernel(pool.queue, kernel, work, group)
                pool.note_launches(len(self.launches), self.flushes)
                results = []
                for result, tensor in self.results:
                    blocks[result].users += 1
                    results.append(Tensor(blocks[result], tensor, checks))
                return results
            finally:
                for block in blocks[len(inputs) :]:
                    pool.give_back(block)


class Builder:
    def __init__(self, pool: Pool, tiles: Tiles, weights: WeightStore, inputs: Sequence[Operand]) -> None:
        self.tiles = tiles
        self._pool, self._weights, self._input_count = pool, weights, len(inputs)
        self._values: dict[Operand, int] = {operand: slot for slot, operand in enumerate(inputs)}
        self._sizes: list[int | str] = []
        self._launches: list[_Launch] = []

    def read(self, operand: Operand) -> Buffer:
        return self.packed("as written", np.asarray, operand) if operand.constant else self._values[operand]

    def write(self, operand: Operand, same_as: int | None = None) -> int:
        slot = self._values[operand] = self.scratch(operand.type.nbytes) if same_as is None else same_as
        return slot

    def scratch(self, size: int | str) -> int:
        """So many bytes, for the length of the step. Given a problem instead, a flag that raises it as InputError."""
        self._sizes.append(size)
        return self._input_count + len(self._sizes) - 1

    def packed(self, recipe: Hashable, pack: Callable[..., np.ndarray], *constants: Operand) -> Block:
        block: Block = self._weights.uploaded(self._pool.constants, recipe, pack, *constants)
        return block

    def table(self, array: np.ndarray) -> Block:
        return self.packed(array.tobytes(), lambda: array)

    def vectors(self, count: int) -> int:
        """How many hold so many values."""
        return ceil_div(count, self.tiles.width)

    def launch(
        self,
        source: Source,
        name: str,
        fields: Mapping[str, Any],
        buffers: Sequence[Buffer | None],
        items: int | None = None,
        parts: int = 1,
        **defines: int,
    ) -> None:
        """A kernel over `items` work-items, by default the field of that name, for each of `parts`."""
        size = defines.setdefault("GROUP", self.tiles.map_group)
        kernel = self._pool.kernel(source, name, {"WIDTH": self.tiles.width, **defines})
        parameters: Any = np.void(source.parameters(name, fields))
        if self._pool.device.takes_parameters_in_memory:
            parameters = self.table(np.frombuffer(parameters, np.uint8))
        given = [parameters, *buffers]
        arguments = [x.buffer if isinstance(x, Block) else x for x in given]
        slots = [(index, x) for index, x in enumerate(given) if isinstance(x, int)]
        groups = ceil_div(fields["items"] if items is None else items, size)
        self._launches.append(_Launch(kernel, arguments, slots, (groups * size, parts), (size, 1)))

    def step(self, outputs: Sequence[Operand], flushes: bool) -> Step:
        return Step(self._pool, self._sizes, self._launches, [(self._values[x], x.type) for x in outputs], flushes)
