"""The interface between the runtime and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from neurun_py.ir import HOST, Graph, Layout, Node, Operand
from neurun_py.kernels.rule import Options
from neurun_py.kernels.step import CompiledStep, WeightStore

# It takes one value for each of its group's `inputs` and returns one for each of its `outputs`. In host memory
# those are numpy arrays, and the inputs are valid only during the call. Runs may call it from several threads.
PythonStep = Callable[..., Sequence[Any]]
Step = PythonStep | CompiledStep


class Memory:
    """Where a backend keeps its operands. Subclass it, under another name, for memory that is not the host's."""

    name: str = HOST

    def copy_in(self, array: np.ndarray) -> Any:
        """Copy a host array, which is valid only during the call, and return a handle to the copy."""
        return array.copy()

    def copy_out(self, handle: Any) -> np.ndarray:
        return np.asarray(handle)


class Backend(ABC):
    """One instance serves one session."""

    name: ClassVar[str]
    layouts: ClassVar[tuple[Layout, ...]] = (Layout.NHWC,)  # of the spatial operations that it takes, by preference
    memory: Memory = Memory()
    # A last resort is chosen only where no other allowed backend takes an operation, and then with a warning.
    last_resort: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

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
    def compile(self, group: "Group", weights: WeightStore) -> Step:
        """Turn a group into a step. What is derived from constants goes through `weights`, which plans share."""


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
