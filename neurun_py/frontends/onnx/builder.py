"""What a converter works with: one node of the file, and the graph that it adds to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.errors import printable
from neurun_py.frontends.emitter import Emitter
from neurun_py.frontends.known import pinned
from neurun_py.frontends.onnx.file import FileGraph, FileNode
from neurun_py.frontends.onnx.scope import Scope
from neurun_py.frontends.stages import Counted, Value, Variables
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand
from neurun_py.ir.arithmetic import Span
from neurun_py.ir.ops import InvalidOperation, require


@dataclass(eq=False, slots=True)
class Builder(Emitter):
    node: FileNode
    scope: Scope
    import_graph: Callable[[FileGraph, Sequence[Value], Scope], list[Value]]
    variables: Variables
    generator: str | None  # the variable that the node draws from, if it has a seed

    def inline(self, body: FileGraph, inputs: Sequence[Value]) -> list[Value]:
        """Import a branch or a loop's body, which may read the names around this node."""
        return self.import_graph(body, inputs, self.scope)

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.node.attributes:
            raise InvalidOperation(f'it lacks the attribute "{attribute}"')
        return self.node.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def choose(self, attribute: str, choices: dict[Any, Any], default: Any = None) -> Any:
        """What `choices` has for an attribute's value."""
        value = self.get(attribute, default)
        if value not in choices:
            raise Unsupported(f"{attribute} = {printable(str(value))} is not supported")
        return choices[value]

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def value(self, x: Operand) -> np.ndarray:
        """A value that the plan must know. Where it comes from data, each value gets a plan of its own."""
        return pinned(self.known.of(x), x.dtype)

    def scalar(self, x: Operand) -> Any:
        self._require_one(x)
        return self.value(x).item()

    def number(self, x: Operand) -> Any:
        """As `scalar`, but it may be open."""
        self._require_one(x)
        return self.known.of(x).item()

    def _require_one(self, x: Operand) -> None:
        if x.type.size != 1:
            raise InvalidOperation(f"it needs one value, but has {x.type}")

    def integer(self, x: Operand) -> int:
        values = self.required_ints(x)
        require(len(values) == 1, f"it needs one integer, but has {len(values)}")
        return values[0]

    def sizes(self, x: Operand | None, attribute: str = "") -> list[int]:
        """Integers that may be open, which newer opsets give as an input, and older ones as an attribute."""
        if x is None:
            return list(self[attribute])
        if x.dtype.kind not in "iu":
            raise InvalidOperation(f"it needs integers, but has {x.type}")
        return self.known.of(x).reshape(-1).tolist()

    def required_ints(self, x: Operand | None, attribute: str = "") -> list[int]:
        """As `sizes`, but plain: for axes and other settings."""
        return list(map(int, self.sizes(x, attribute)))

    def ints(self, x: Operand | None, attribute: str = "") -> list[int] | None:
        return None if x is None and self.get(attribute) is None else self.required_ints(x, attribute)

    def counted(self, padded: Operand, axis: int, count: Operand) -> Operand | Counted:
        """The first `count` along an axis. Unless that is known, the stage ends here."""
        if count.constant:
            return self.slice(padded, {axis: Span(0, count.data.item())})
        return Counted(padded, axis, count)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise InvalidOperation(f"axis {axis} is outside a rank of {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        result = [self.axis(axis, rank) for axis in axes]
        require(len(set(result)) == len(result), "it names an axis twice")
        return result
