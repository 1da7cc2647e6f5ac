"""Resolve a config's pins on the graph as imported."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from neurun_py.config import Config
from neurun_py.errors import ConfigError, printable
from neurun_py.ir import Graph, Pin, Source, ops

_DEEPEST_MODULE = 32


def type_pin(config: Config, op: ops.Op) -> Pin | None:
    backend = config.ops.get(op.name)
    return Pin(backend, f"ops: {op.name}") if backend else None


def _sources(graph: Graph) -> Collection[Source]:
    return dict.fromkeys([*graph.folded, *graph.elsewhere, *(each for node in graph.nodes for each in node.sources)])


def match_precisions(graph: Graph, config: Config) -> dict[Source, str]:
    keys = matching_keys(_sources(graph), config, "precisions", graph.origin) if config.precisions else {}
    return {source: config.precisions[key] for source, key in keys.items()}


def apply_precisions(graph: Graph, config: Config, exceptions: Mapping[Source, str]) -> None:
    """A fused node takes the exception of the first of its sources that has one."""
    for node in graph.nodes:
        node.precision = next((exceptions[each] for each in node.sources if each in exceptions), config.precision)


def apply_pins(graph: Graph, config: Config) -> dict[Source, Pin]:
    """Pin the nodes. Returns the pin of each node of the file that has one, folded nodes included."""
    if not config.nodes and not config.ops:
        return {}
    keys = matching_keys(_sources(graph), config, "nodes", graph.origin) if config.nodes else {}
    node_pins = {source: Pin(config.nodes[key], f"nodes: {printable(str(key))}") for source, key in keys.items()}
    pins = dict(node_pins)
    for node in graph.nodes:
        if not node.implied:
            by_node = next((node_pins[source] for source in node.sources if source in node_pins), None)
            node.pin = by_node or type_pin(config, node.op)
            if node.pin and node.sources:
                pins.setdefault(node.sources[0], node.pin)
    return pins


def notes_on_folded(graph: Graph, pins: Mapping[Source, Pin]) -> list[str]:
    return [
        f'"{pins[source].key}" pins node {source.index} ("{printable(source.name)}"), which was folded away'
        for source in graph.folded
        if source in pins
    ]


def matching_keys(sources: Collection[Source], config: Config, section: str, model: str) -> dict[Source, int | str]:
    """The key of a section of the config that decides for each node. A key that matches none is an error."""
    given = getattr(config, section)
    globs = [key for key in given if isinstance(key, str) and not set(key).isdisjoint("*?[")]
    unmatched = dict.fromkeys(given)
    # JSON has only text for keys, so digits that are no node's name are an index.
    names = {source.name for source in sources}
    by_index = {int(key): key for key in given if _is_index(key) and key not in names}
    ranges = {key: span for key in given if key not in names and (span := _range(key))}
    matched = {}
    for source in sources:
        modules = _modules_around(source)
        # Digits alone are an index, though the children of a `Sequential` have such names.
        named = (by_index.get(source.index), source.name, *(path for path in modules if not _is_index(path)))
        keys = [key for key in named if key is not None and key in given]
        keys += [key for key, span in ranges.items() if source.index in span]
        keys += [glob for glob in globs if any(fnmatchcase(name, glob) for name in (source.name, *modules))]
        for key in keys:
            unmatched.pop(key, None)
        if keys:
            matched[source] = keys[0]
    if unmatched:
        listed = ", ".join(printable(repr(key)) for key in unmatched)
        raise ConfigError(
            f"{config.origin}: {section}: no node of {model} matches {listed}; `neurun dump --explain` lists them"
        )
    return matched


def _modules_around(source: Source) -> list[str]:
    """From the innermost outwards."""
    parts = source.module.split(".", _DEEPEST_MODULE)
    paths = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    return [path for path in paths if path]


def _range(key: int | str) -> range | None:
    """`FIRST..LAST`, both included."""
    first, _, last = str(key).partition("..")
    return range(int(first), int(last) + 1) if _is_index(first) and _is_index(last) else None


def _is_index(key: int | str) -> bool:
    return isinstance(key, int) or (key.isdecimal() and len(key) < 19)
