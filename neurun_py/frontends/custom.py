"""The operators that users define, by a call or by an entry point."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from neurun_py.config import operators
from neurun_py.errors import ConfigError, printable
from neurun_py.ir.ops import CustomDefinition

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "neurun_py.operators"


def register_operator(name: str, shape_rule: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Define a TFLite custom code, or an ONNX `domain.Type`, for the models that are loaded from here on.

    `shape_rule(attributes, *types)` gives the `TensorType` of the output, or a list with one for each.
    `function(attributes, *arrays)` gives the arrays. An input that the node leaves out is None.
    """
    if not isinstance(name, str) or not name:
        raise ConfigError(f"register_operator: the name must be text, not {name!r}")
    if not (callable(shape_rule) and callable(function)):
        raise ConfigError(f"register_operator: {printable(name)}: the shape rule and the function must be callable")
    operators.REGISTERED[name] = CustomDefinition(shape_rule, function)


def find_definition(name: str, is_built_in: bool) -> CustomDefinition | None:
    """A call overrides a built-in operator. An entry point does not, so most models never scan the packages."""
    definition = _definition(name, is_built_in)
    operators.uses += definition is not None
    return definition


def _definition(name: str, is_built_in: bool) -> CustomDefinition | None:
    if name in operators.REGISTERED or is_built_in:
        return operators.REGISTERED.get(name)
    points = _entry_points(tuple(sys.path)).get(name)
    if not points:
        return None
    try:
        if len({point.value for point in points}) > 1:
            raise LookupError("several packages define it; uninstall all but one")
        pair = points[0].load()
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(map(callable, pair))):
            raise TypeError(f"its entry point gives {pair!r}, which is no pair of a shape rule and a function")
    except Exception as error:
        packages = " and ".join(point.dist.name if point.dist else point.value for point in points)
        problem = f"operator {name} ({packages}) could not be loaded: {type(error).__name__}: {error}"
        raise ConfigError(printable(problem)) from error
    return CustomDefinition(*pair)


@functools.lru_cache(maxsize=1)
def _entry_points(_search_path: tuple[str, ...]) -> dict[str, list["EntryPoint"]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        found.setdefault(point.name, []).append(point)
    return found
