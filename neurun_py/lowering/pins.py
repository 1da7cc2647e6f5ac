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


def apply_pins(graph: Graph, config: Config) -> dict[Source, Pin]:
    """Pin the nodes. Returns the pin of each node of the file that has one, folded nodes included."""
    if not config.nodes and not config.ops:
        return {}
    sources = dict.fromkeys(
        [*graph.folded, *graph.elsewhere, *(source for node in graph.nodes for source in node.sources)]
    )
    node_pins = match_node_pins(sources, config, graph.origin) if config.nodes else {}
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


def match_node_pins(sources: Collection[Source], config: Config, model: str) -> dict[Source, Pin]:
    """The pin that `nodes` gives each of them. A key that matches none is an error."""
    globs = [key for key in config.nodes if isinstance(key, str) and not set(key).isdisjoint("*?[")]
    unmatched = dict.fromkeys(config.nodes)
    # JSON has only text for keys, so digits that are no node's name are an index.
    names = {source.name for source in sources}
    by_index = {int(key): key for key in config.nodes if _is_index(key) and key not in names}
    ranges = {key: span for key in config.nodes if key not in names and (span := _range(key))}
    pins = {}
    for source in sources:
        modules = _modules_around(source)
        # Digits alone are an index, though the children of a `Sequential` have such names.
        named = (by_index.get(source.index), source.name, *(path for path in modules if not _is_index(path)))
        keys = [key for key in named if key is not None and key in config.nodes]
        keys += [key for key, span in ranges.items() if source.index in span]
        keys += [glob for glob in globs if any(fnmatchcase(name, glob) for name in (source.name, *modules))]
        for key in keys:
            unmatched.pop(key, None)
        if keys:
            pins[source] = Pin(config.nodes[keys[0]], f"nodes: {printable(str(keys[0]))}")
    if unmatched:
        listed = ", ".join(printable(repr(key)) for key in unmatched)
        raise ConfigError(
            f"{config.origin}: nodes: no node of {model} matches {listed}; `neurun dump --explain` lists them"
        )
    return pins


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
