"""Notices any change to a module's weights, which a session has packed, without reading them all at each call.

A tensor's `_version` misses writes through `.data`. But once a tensor has a lazy clone, PyTorch moves it to new memory
before any write, so its address tells, and the clone is a snapshot that costs nothing. A tensor whose memory something
outside PyTorch can write, such as a numpy array, is compared with a copy instead.
"""

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from neurun_py.files.exported import memory_of

# A smaller tensor is compared about as quickly as its address is read.
LEAST_CLONED_BYTES = 16 << 10

_PLAIN = Tensor, torch.nn.Parameter
_ALONE = 1, 1
# The search for lent tensors takes most of a second. These counts of holders have been found to include none.
_harmless: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]] = weakref.WeakKeyDictionary()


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
        """The places of the tensors whose values differ."""

        def differs(place: int) -> bool:
            is_cloned = self._clones[place] is not None and other._clones[place] is not None
            if is_cloned and self._addresses[place] == other._addresses[place]:
                return False
            return not bytes(self.contents[place]).startswith(other.contents[place])

        return list(filter(differs, range(len(self.contents))))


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
    """The storages that numpy or DLPack holds. Each does so through a tensor that no Python container refers to."""
    doubtful = {_storage(x): x for x in tensors if _holders(x) != _ALONE and not _is_cleared(x)}
    if not doubtful:
        return set()
    objects = gc.get_objects()
    aliases: dict[int, list[Tensor]] = defaultdict(list)
    for x in objects:
        if type(x) in _PLAIN and torch._C._has_storage(x) and _storage(x) in doubtful:
            aliases[_storage(x)].append(x)
    referred = {id(x) for x in gc.get_referents(*objects) if type(x) in _PLAIN}

    def is_lent(x: Tensor) -> bool:
        views = sum(y._base is x for y in aliases[_storage(x)])
        # Autograd holds a tensor that needs gradients, and such a tensor cannot be lent.
        return not x.requires_grad and (x._use_count() > 1 + views or not (views or id(x) in referred))

    # After `gc.freeze` there are no aliases to look at.
    lent = {storage for storage in doubtful if not aliases[storage] or any(map(is_lent, aliases[storage]))}
    _harmless.update({x.untyped_storage(): _holders(x) for storage, x in doubtful.items() if storage not in lent})
    return lent


def _is_cleared(tensor: Tensor) -> bool:
    """numpy locks the size of a storage, which tells its tensor from a harmless one that has gone meanwhile."""
    storage = tensor.untyped_storage()
    return storage.resizable() and _harmless.get(storage) == _holders(tensor)


def _holders(tensor: Tensor) -> tuple[int, int]:
    """How many hold its storage, apart from the storage's own object, and how many hold the tensor."""
    return torch._C._storage_Use_Count(_storage(tensor)) - 1, tensor._use_count()
