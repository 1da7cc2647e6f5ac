"""Notices any change to a module's weights, which a session has packed, without reading them all at each call.

A tensor's `_version` misses writes through `.data`. But once a tensor has a lazy clone, PyTorch moves it to new memory
before any write, so its address tells, and the clone is a snapshot that costs nothing. A tensor whose memory something
outside PyTorch can write, such as a numpy array, is compared with a copy instead.
"""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from neurun_py.files.exported import memory_of

# A smaller tensor is compared about as quickly as its address is read.
LEAST_CLONED_BYTES = 16 << 10


class Watch:
    """The values that some tensors have now. It keeps none of the tensors alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        lent = _lent([x for x in tensors if x.nbytes >= LEAST_CLONED_BYTES])
        mapped = _mapped_files()
        clones = [
            None if x.nbytes < LEAST_CLONED_BYTES or _storage(x) in lent else _lazy_clone(x, mapped) for x in tensors
        ]
        self._addresses = list(map(Tensor.const_data_ptr, tensors))
        self._clones = clones  # while they live, no other tensor can get their addresses
        self._live: list[memoryview] = []
        self._copies: list[bytes] = []
        self.contents: list[memoryview] = []
        for tensor, clone in zip(tensors, clones, strict=True):
            if clone is not None:
                self.contents.append(memory_of(clone.contiguous()))
                continue
            # It is read only while the tensor has the same address.
            self._live.append(memory_of(tensor, keep=False))
            self._copies.append(bytes(self._live[-1]))
            is_plain = tensor.is_contiguous()
            self.contents.append(memoryview(self._copies[-1]) if is_plain else memory_of(tensor.detach().contiguous()))

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """True only if they still have those values. Dynamo's guards see to their types, sizes and strides."""
        is_in_place = list(map(Tensor.const_data_ptr, tensors)) == self._addresses
        return is_in_place and all(map(bytes.startswith, self._copies, self._live))

    def differences(self, other: "Watch") -> list[int]:
        pairs = enumerate(zip(self.contents, other.contents, strict=True))
        return [place for place, (ours, theirs) in pairs if not bytes(ours).startswith(theirs)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _lazy_clone(tensor: Tensor, mapped: Collection[range]) -> Tensor | None:
    """None for memory that PyTorch did not allocate, and that others may write."""
    storage = tensor.untyped_storage()
    if not storage.resizable() and any(tensor.const_data_ptr() in span for span in mapped):
        # safetensors leaves weights in a private mapping of their file, which cannot be cloned lazily.
        storage._swap_data_ptr_(storage.clone())
    with contextlib.suppress(RuntimeError):
        return torch._lazy_clone(tensor.detach())
    return None


def _mapped_files() -> list[range]:
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    private = (span.split(b"-") for span, access, _, _, inode, *_ in lines if access == b"rw-p" and inode != b"0")
    return [range(int(first, 16), int(end, 16)) for first, end in private]


def _lent(tensors: Sequence[Tensor]) -> set[int]:
    """The storages that have a holder which Python cannot see. numpy and DLPack hold a tensor in that way."""

    def holders(storage: int) -> int:
        return torch._C._storage_Use_Count(storage) - 1  # the object of the storage itself is none

    doubtful = {_storage(x) for x in tensors if holders(_storage(x)) > 1 or x._use_count() > 1}
    if not doubtful:
        return set()
    seen: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for x in gc.get_referents(*gc.get_objects()):
        if type(x) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(x) and _storage(x) in doubtful:
            seen[_storage(x)] |= {id(each): each for each in (x, x._base) if each is not None}

    def is_lent(storage: int) -> bool:
        aliases = seen[storage].values()
        # Autograd holds a tensor that needs gradients, and such a tensor cannot be lent.
        is_held = any(not x.requires_grad and x._use_count() > 1 + sum(y._base is x for y in aliases) for x in aliases)
        return is_held or holders(storage) > len(aliases)

    return set(filter(is_lent, doubtful))
