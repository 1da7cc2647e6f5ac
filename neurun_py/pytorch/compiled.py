"""What PyTorch calls in place of a graph. One graph may serve many modules, each of which gets its own session."""

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurun_py import frontends
from neurun_py.config import Config
from neurun_py.errors import ConfigError, UnsupportedError, warn
from neurun_py.files.exported import memory_of, with_weights
from neurun_py.ir import Source
from neurun_py.lowering.pins import matching_keys
from neurun_py.pytorch.exports import Export, exported
from neurun_py.pytorch.traced import Traced, evaluated
from neurun_py.pytorch.weights import Watch
from neurun_py.session import Session
from neurun_py.session.cached import CachedCatalog

ORIGIN = "the graph of torch.compile"
MOST_EXPORTS = 8  # of one graph in memory; each has packed weights of its own
MOST_SIZES = 1024  # whose export is remembered
# A buffer that changes so often while the parameters stay is state. It becomes an input, so that it costs no new plan.
CHANGES_OF_STATE = 2

logger = logging.getLogger("neurun_py.torch")
_accounted_for: set[tuple[str, int | str]] = set()  # keys of configs that have matched, or been warned of


@dataclass(frozen=True)
class _Bound:
    """A session, and the weights that it was made from."""

    session: Session
    weights: list[int]  # places among the arguments
    watch: Watch
    changes: Counter[int]
    parameters: list[weakref.ref[Tensor]]  # the death of one drops the session


@dataclass(eq=False)
class _Variant:
    export: Export
    sessions: dict[tuple[int, ...], _Bound] = field(default_factory=dict)  # by the identities of the parameters


class CompiledGraph:
    def __init__(self, graph: torch.fx.GraphModule, config: Config) -> None:
        self._traced, self._config = Traced(graph, ORIGIN), config
        examples = self._traced.examples
        self._parameters = [place for place in self._traced.weights if isinstance(examples[place], torch.nn.Parameter)]
        self._variants: list[_Variant] = []
        self._known: dict[tuple[Any, ...], _Variant] = {}
        self._lock = threading.RLock()

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        traced = self._traced
        arguments = (*given, *traced.held)
        sizes = tuple(arguments[place] if axis is None else arguments[place].shape[axis] for place, axis in traced.open)
        floats = tuple(repr(arguments[place].item()) for place in traced.floats)
        variant = self._known.get((sizes, floats)) or self._variant(arguments, sizes, floats)
        export = variant.export
        results = self._run(variant, arguments) if export.graph else []
        for place, value in zip(export.mutated, results[len(traced.computed) :], strict=True):
            self._write(arguments, place, value)
        outputs: list[Any] = [None] * len(traced.results)
        for number, value in zip(traced.computed, results, strict=False):
            outputs[number] = value if isinstance(traced.results[number], Tensor) else value.item()
        if traced.views:
            self._share(arguments, outputs)
        return tuple(outputs)

    def _variant(self, arguments: Sequence[Any], sizes: tuple[int, ...], floats: tuple[str, ...]) -> _Variant:
        with self._lock:
            variant = next((each for each in self._variants if each.export.serves(sizes, floats)), None)
            if variant is None:
                self._traced.check(arguments)
                variant = _Variant(exported(self._traced, arguments, sizes, floats, self._config.cache))
                self._variants = [*self._variants, variant][-MOST_EXPORTS:]
                self._known = {}
            if len(self._known) >= MOST_SIZES:
                self._known = {}
            self._known[sizes, floats] = variant
            return variant

    def _run(self, variant: _Variant, arguments: Sequence[Any]) -> list[Tensor]:
        identity = tuple([id(arguments[place]) for place in self._parameters])
        bound = variant.sessions.get(identity)
        is_new = bound is None or not bound.watch.holds([arguments[place] for place in bound.weights])
        if bound is None or is_new:
            with self._lock:
                bound = variant.sessions[identity] = self._bind(variant, identity, arguments)
        session, places = bound.session, variant.export.inputs
        results = session.run({spec.name: _array(arguments[places[spec.name]], spec.dtype) for spec in session.inputs})
        if is_new and logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s", session.lir(verbose=True))
        return list(map(torch.from_numpy, results.values()))

    def _bind(self, variant: _Variant, identity: tuple[int, ...], arguments: Sequence[Any]) -> _Bound:
        export, old = variant.export, variant.sessions.get(identity)
        weights = old.weights if old else [place for place in self._traced.weights if place not in export.mutated]
        watch, changes = Watch([arguments[place] for place in weights]), old.changes if old else Counter()
        if old:
            changed = [weights[number] for number in watch.differences(old.watch)]
            if not changed:  # they have only moved
                return replace(old, watch=watch)
            if set(changed).isdisjoint(self._parameters):
                changes.update(changed)
            if state := {place for place in changed if changes[place] >= CHANGES_OF_STATE}:
                weights = [place for place in weights if place not in state]
                watch = Watch([arguments[place] for place in weights])
        names = {place: name for name, place in export.inputs.items()}
        files = with_weights(export.graph, {names[x]: y for x, y in zip(weights, watch.contents, strict=True)}, ORIGIN)
        config = replace(self._config, threads=self._config.threads or torch.get_num_threads(), cache=False)
        if config.nodes or config.precisions:
            sources = frontends.parse(files).sources or ()
            nodes, precisions = (_own_keys(config, section, sources) for section in ("nodes", "precisions"))
            config = replace(config, nodes=nodes, precisions=precisions)
        drop = functools.partial(_drop, weakref.ref(variant), identity)
        parameters = [weakref.ref(arguments[place], drop) for place in self._parameters]
        return _Bound(Session(CachedCatalog(files, config)), weights, watch, changes, parameters)

    def _write(self, arguments: Sequence[Any], place: int, value: Tensor) -> None:
        address = torch._C._data_address(arguments[place])
        if address and sum(isinstance(x, Tensor) and torch._C._data_address(x) == address for x in arguments) > 1:
            name = self._traced.inputs[place].name
            raise UnsupportedError(f'{ORIGIN}: it writes to "{name}", which shares its memory with another input')
        arguments[place].detach().copy_(value)

    def _share(self, arguments: Sequence[Any], outputs: list[Any]) -> None:
        """Give the outputs that are views the memory that they have in PyTorch."""
        traced = self._traced
        symbols = traced.symbols(arguments)
        memories: dict[int, Tensor] = {}
        for number, view in traced.views.items():
            shape, strides = ([evaluated(n, symbols) for n in x] for x in (view.example.shape, view.example.stride()))
            offset = evaluated(view.offset, symbols)
            if view.of_input is not None:
                base = arguments[view.of_input]
                is_base = view.example is traced.examples[view.of_input]
                outputs[number] = base if is_base else base.as_strided(shape, strides, base.storage_offset() + offset)
                continue
            if view.storage not in memories:
                count = evaluated(view.example.untyped_storage().nbytes(), symbols) // view.example.itemsize
                memories[view.storage] = outputs[number].new_empty(count)
            shared = memories[view.storage].as_strided(shape, strides, offset)
            once = tuple(slice(None) if stride else slice(1) for stride in strides)  # an expanded axis repeats
            shared[once] = outputs[number][once]
            outputs[number] = shared


def _drop(variant: weakref.ref[_Variant], identity: tuple[int, ...], _: object) -> None:
    if alive := variant():
        alive.sessions.pop(identity, None)


def _array(value: Tensor | int, dtype: np.dtype) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.array(value, dtype)
    return np.frombuffer(memory_of(value.resolve_neg().contiguous()), dtype).reshape(value.shape)


def _own_keys(config: Config, section: str, sources: Sequence[Source]) -> dict[int | str, Any]:
    """With graph breaks, a key for nodes may be meant for another graph, which may not have been traced yet."""
    own = {}
    for key, value in getattr(config, section).items():
        try:
            matching_keys(sources, replace(config, **{section: {key: value}}), section, ORIGIN)  # type: ignore[arg-type]
            own[key] = value
        except ConfigError:
            if (config.origin, key) not in _accounted_for:
                warn(f"{config.origin}: {section}: no node of {ORIGIN} matches {key!r}, unless one after a break does")
        _accounted_for.add((config.origin, key))
    return own
