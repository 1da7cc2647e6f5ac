"""A session's queue and buffers on its device."""

import bisect
import threading
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from neurun_py.backends import Memory
from neurun_py.backends.opencl.driver import Device, DeviceError, check_process, cl
from neurun_py.backends.opencl.programs import Source
from neurun_py.errors import InputError
from neurun_py.ir import TensorType

# A small tensor that lives long would otherwise hold a large block, and the next large tensor would need another.
MOST_OVERSIZE = 3
# A driver may hold queued work back until a flush, and a phone's does. So the device would idle while the host queues.
LAUNCHES_PER_FLUSH = 8
_SIZE = attrgetter("size")


@dataclass(eq=False, slots=True)
class Block:
    buffer: Any
    size: int
    users: int = 1


class Check(NamedTuple):
    """A flag that a kernel raises on bad data. It travels with the results, and is read when one is copied out."""

    flag: Any
    problem: str


@dataclass(eq=False, slots=True)
class Tensor:
    """The handle."""

    block: Block
    type: TensorType
    checks: tuple[Check, ...] = ()


class Pool(Memory):
    """The tensors of runs. The queue is in order, so a block may be used again as soon as its last reader is queued."""

    name = "opencl"

    def __init__(self, device: Device, limit: int, slack: int) -> None:
        """`limit` is in bytes, or 0 for all that the device has. Each buffer is `slack` bytes longer than asked."""
        self.device, self._slack = device, slack
        self.queue = cl.CommandQueue(device.context)
        self.lock = threading.RLock()  # for the blocks, and from setting a kernel's arguments until it is queued
        self.constants = Constants(self)
        self.held_bytes = 0
        self._limit = min(limit or device.device.global_mem_size, device.device.global_mem_size)
        self._free: list[Block] = []  # by size
        self._unflushed = 0  # launches
        self._kernels: dict[Hashable, Any] = {}
        self._writes: deque[Any] = deque()  # their events keep the host's arrays alive

    def kernel(self, source: Source, name: str, defines: Mapping[str, int]) -> Any:
        """Making one takes longer than all else in a step, so steps share it, and set all its arguments in each run."""
        key = source, name, *defines.items()
        if key not in self._kernels:
            self._kernels[key] = self.device.kernel(source, name, defines)
        return self._kernels[key]

    def note_launches(self, count: int, flushes: bool) -> None:
        self._unflushed += count
        if flushes or self._unflushed >= LAUNCHES_PER_FLUSH:
            self.queue.flush()
            self._unflushed = 0

    def take(self, size: int) -> Block:
        """The smallest free block that fits. Else the next smaller makes way for a new one, so that few pile up."""
        index = bisect.bisect_left(self._free, size, key=_SIZE)
        if index == len(self._free) or self._free[index].size > MOST_OVERSIZE * size:
            if index:
                self.drop(self._free.pop(index - 1))
            return self.new_block(size)
        block = self._free.pop(index)
        block.users = 1
        return block

    def give_back(self, block: Block) -> None:
        block.users -= 1
        if not block.users:
            bisect.insort(self._free, block, key=_SIZE)

    def new_block(self, size: int, contents: np.ndarray | None = None) -> Block:
        while self._free and self.held_bytes + size + self._slack > self._limit:
            self.drop(self._free.pop())
        try:
            if self.held_bytes + size + self._slack > self._limit:
                raise MemoryError(f"the limit is {self._limit}")
            if contents is None:
                buffer = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE, size + self._slack)
            else:
                padded = np.concatenate([contents.reshape(-1).view(np.uint8), np.zeros(self._slack, np.uint8)])
                flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
                buffer = cl.Buffer(self.device.context, flags, hostbuf=padded)
        except (MemoryError, cl.Error) as error:
            wanted = f"{size} bytes beside the {self.held_bytes} in use"
            raise DeviceError(f"{self.device.name} is full: it has no room for {wanted} ({error})") from None
        self.held_bytes += size + self._slack
        return Block(buffer, size)

    def drop(self, block: Block) -> None:
        """The driver frees it once the queue is past it."""
        self.held_bytes -= block.size + self._slack
        block.buffer = None

    def new_flag(self) -> Any:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.device.context, flags, hostbuf=np.zeros(1, np.int32))

    def copy_in(self, array: np.ndarray) -> Tensor:
        """A blocking write would wait for all that is queued, so the queue gets an array of its own."""
        check_process()
        with self.lock:
            while self._writes and self._writes[0].command_execution_status <= cl.command_execution_status.COMPLETE:
                self._writes.popleft()
            block = self.take(array.nbytes)
            if array.size:
                self._writes.append(cl.enqueue_copy(self.queue, block.buffer, array.flatten(), is_blocking=False))
        return Tensor(block, TensorType(array.shape, array.dtype))

    def copy_out(self, handle: Tensor) -> np.ndarray:
        array = np.empty(handle.type.size, handle.type.dtype)
        flags = [np.empty(1, np.int32) for _ in handle.checks]
        reads = [
            cl.enqueue_copy(self.queue, flag, check.flag, is_blocking=False)
            for flag, check in zip(flags, handle.checks, strict=True)
        ]
        if array.size:
            cl.enqueue_copy(self.queue, array, handle.block.buffer)
        for read, flag, check in zip(reads, flags, handle.checks, strict=True):
            read.wait()
            if flag[0]:
                raise InputError(check.problem)
        return array.reshape(handle.type.shape)

    def wait(self) -> None:
        check_process()
        self.queue.finish()

    def release(self, handle: Tensor) -> None:
        with self.lock:
            self.give_back(handle.block)

    def close(self) -> None:
        self.wait()
        self._writes.clear()
        while self._free:
            self.drop(self._free.pop())


class Constants(Memory):
    """Weights and tables. They stay for long, so each has a block of just its size, outside the pool."""

    name = Pool.name

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def copy_in(self, array: np.ndarray) -> Block:
        check_process()
        with self._pool.lock:
            return self._pool.new_block(array.nbytes, array)

    def release(self, handle: Block) -> None:
        with self._pool.lock:
            self._pool.drop(handle)
