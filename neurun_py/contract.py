"""The contract between the compiler and a backend: what a backend is asked, what it is given and what it returns."""

import copy
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from neurun_py.cache.snapshots import release_pages
from neurun_py.executable.arrays import aligned, aligned_whole
from neurun_py.ir import HOST, Graph, Layout, Node, Operand, Permutation, TensorType
from neurun_py.simd import slabs
from neurun_py.simd.kernel import Buffer, Kernel


@dataclass(frozen=True)
class Options:
    """The settings that reach a backend."""

    threads: int = 1
    precision: Literal["f32", "bf16", "int8"] = "f32"  # `Node.precision` has the config's exceptions
    fuse_steps: bool = True
    winograd: bool = True
    sparse_kernels: bool = True
    # The backend's `option_defaults`, overridden by what the config has for it under `options`.
    own: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes of one step."""

    nodes: tuple[Node, ...]

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """The distinct operands that come from outside, in order of first use. Constants are not among them."""
        inner = set(self.nodes)
        used = (operand for node in self.nodes for operand in node.inputs)
        return tuple(dict.fromkeys(o for o in used if o.constant is None and o.producer not in inner))

    @cached_property
    def outputs(self) -> tuple[Operand, ...]:
        """The results that are not used up inside the group."""
        inner = set(self.nodes)
        made = (operand for node in self.nodes for operand in node.outputs)
        return tuple(o for o in made if o.output_names or not o.consumers or not inner.issuperset(o.consumers))


@dataclass(frozen=True)
class View:
    """`part` is the bytes of `whole` from `offset` on."""

    part: Operand
    whole: Operand
    offset: int = 0


@dataclass(frozen=True)
class CompiledStep:
    """Kernels that run one after another, each finished on all workers before the next begins."""

    kernels: Sequence[Kernel] = ()
    # Outputs that are parts of an input, which is not constant. Always honoured, so no kernel need write them.
    views: Sequence[View] = ()
    # Inputs that had best be produced inside an output, each with the kernel that copies it there otherwise.
    placements: Sequence[tuple[View, Kernel]] = ()
    # (output, input) of equal size, where the output may overwrite an input that nothing else needs.
    overwrites: Sequence[tuple[Operand, Operand]] = ()
    method: str = ""  # the algorithm, for the verbose LIR
    # What it means when a kernel returns a status other than 0. Pieces of text may have open sizes between them.
    failure: str | tuple[str | int, ...] = ""
    # Inputs that the kernels never read beyond, so that they may be read from the caller's own array.
    borrows: Sequence[Operand] = ()
    # (output, input) where the output is the input with further rows. Kernels take the `Capacity` of both, and leave
    # the rows alone where the two start at one address: they fail instead, and the run is made again with copies.
    extends: Sequence[tuple[Operand, Operand]] = ()


# It takes one value for each of its group's `inputs` and returns one for each of its `outputs`. In host memory
# those are numpy arrays, and the inputs are valid only during the call. Runs may call it from several threads.
PythonStep = Callable[..., Sequence[Any]]
Step = PythonStep | CompiledStep


def when_collected(owner: object, function: Callable[..., object], *arguments: object) -> None:
    """Call the function once `owner` is gone, or at exit. A forked child leaves that to its parent."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and function(*arguments))


@dataclass(eq=False)
class _Upload:
    handle: Any


class WeightStore:
    """Arrays derived from constants, kept for as long as a plan holds on to them."""

    def __init__(self, stored: Callable[[np.ndarray], np.ndarray | None] = lambda array: None) -> None:
        """`stored` gives an equal array from the cache, if there is one, which processes then share."""
        self._stored = stored
        self._arrays: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
        self._uploads: weakref.WeakValueDictionary[Hashable, _Upload] = weakref.WeakValueDictionary()
        self._held: set[_Upload] = set()
        self._slabs = slabs.Slabs()
        self._backends: object = None

    def _for_plan(self, backends: object) -> "WeightStore":
        """The same store, which holds on to one plan's uploads. No backend is torn down before they are released."""
        own = copy.copy(self)
        own._held, own._backends = set(), backends
        return own

    def packed(self, recipe: Hashable, pack: Callable[..., np.ndarray], *constants: Operand) -> np.ndarray:
        """`pack(*arrays)`, contiguous and aligned. `recipe` names the packing and all else that it depends on."""
        key = _key(recipe, constants)
        array = self._arrays.get(key)
        if array is None:
            array = np.asarray(pack(*[operand.data for operand in constants]))
            if (stored := self._stored(array)) is not None:
                array = stored
            # A large array that was packed into its place is not copied, which would double its memory for a moment.
            elif aligned_whole(array) is not array or array.nbytes < slabs.MOST_BYTES:
                array = aligned(array, self._slabs.allocate)
            self._arrays[key] = array
            if array.nbytes >= 1 << 18:
                release_pages()
        return array

    def uploaded(self, memory: "Memory", recipe: Hashable, pack: Callable[..., np.ndarray], *constants: Operand) -> Any:
        """The handle of `pack(*arrays)` in that memory. Plans share it, and it is released after the last of them."""
        key = (id(memory), _key(recipe, constants))
        upload = self._uploads.get(key)
        if upload is None:
            array = np.asarray(pack(*[operand.data for operand in constants]), order="C")
            upload = self._uploads[key] = _Upload(memory.copy_in(array))
            when_collected(upload, lambda handle, _: memory.release(handle), upload.handle, self._backends)
            if array.nbytes >= 1 << 18:
                release_pages()
        self._held.add(upload)
        return upload.handle

    def array(self, constant: Operand) -> np.ndarray:
        """A constant as it is written."""
        return self.packed("as written", np.asarray, constant)

    def address(self, operand: Operand) -> Buffer | np.ndarray:
        """Any operand as a kernel's pointer argument."""
        return self.array(operand) if operand.constant else buffer(operand)


def _key(recipe: Hashable, constants: Sequence[Operand]) -> Hashable:
    return (recipe, *[(operand.constant.key, operand.shape) for operand in constants if operand.constant])


def buffer(operand: Operand, offset: int = 0, dtype: np.dtype | None = None) -> Buffer:
    """A pointer to an operand in the arena, `offset` elements of `dtype` from its start."""
    dtype = operand.dtype if dtype is None else np.dtype(dtype)
    return Buffer(operand, dtype, offset * dtype.itemsize)


class Memory:
    """Where a backend keeps its operands. Subclass it, under another name, for memory that is not the host's."""

    name: str = HOST

    def copy_in(self, array: np.ndarray) -> Any:
        """Copy a host array, which is valid only during the call, and return a handle to the copy."""
        return array.copy()

    def copy_out(self, handle: Any) -> np.ndarray:
        """The value on the host. It waits for the queued work that makes it."""
        return np.asarray(handle)

    def wait(self) -> None:
        """Return once all queued work is done, or raise what went wrong in it. An ordinary run does not call it."""

    def release(self, handle: Any) -> None:
        """No further step will get this handle. Steps that are already queued may still read it."""

    def transposer(self, tensor: TensorType, permutation: Permutation) -> PythonStep | None:
        """A step that transposes such a tensor within this memory. Without one, the host changes layouts."""
        return None


class Backend(ABC):
    """One instance serves one session."""

    name: ClassVar[str]
    layouts: ClassVar[tuple[Layout, ...]] = (Layout.NHWC,)  # of the spatial operations that it takes, by preference
    memory: Memory = Memory()
    # A last resort is chosen only where no other allowed backend takes an operation, and then with a warning.
    last_resort: ClassVar[bool] = False
    # The keys that a config may give it under `options`. A value must have its default's type.
    option_defaults: ClassVar[Mapping[str, bool | int | float | str]] = {}
    # Whether it may be shown open dimensions. Any other backend sees copies of the nodes, with fixed shapes.
    _takes_open_shapes: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

    def unavailable_reason(self) -> str | None:
        """Why it cannot work here, such as a missing driver. If there is a reason, it is asked nothing else."""
        return None

    def list_devices(self) -> Sequence[str]:
        """A line for each device that it could use, for `neurun backends`."""
        return ()

    def option_choices(self) -> Mapping[str, Sequence[bool | int | float | str]]:
        """The values that `neurun tune` should try for those of its options that only affect speed."""
        return {}

    def teardown(self) -> None:  # noqa: B027
        """Called once, when the session is gone or at exit, after all of its handles have been released."""

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run the node, or None if it can. The answer must not depend on the layout."""

    @abstractmethod
    def cost(self, node: Node) -> float:
        """The estimated seconds that the node takes here as a step of its own. The same on every call."""

    def absorbs(self, producer: Node, consumer: Node) -> bool:
        """Whether `consumer` would cost nothing beside `producer`, were both placed here."""
        return False

    def partition(self, graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
        """Split the nodes placed here into those that each run as one step. A step is named for its first."""
        return [[node] for node in nodes]

    @abstractmethod
    def compile(self, group: Group, weights: WeightStore) -> Step:
        """Turn a group into a step. What is derived from constants goes through `weights`, which plans share."""
