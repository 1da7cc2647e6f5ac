"""What `Session.stream` returns."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.errors import ConfigError, InputError, printable
from neurun_py.executable.interface import LOGITS
from neurun_py.executable.specs import Shape
from neurun_py.runtime import chain
from neurun_py.runtime.binding import Binding
from neurun_py.runtime.caches import Caches
from neurun_py.session.feedback import DERIVED, Pair, decoder_inputs, first_values, is_one_token
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.variables import RUNS_BEFORE_OWN_BINDING, State


class _Checkpoint:
    """A stream between two runs. A run ends by putting another in its place, so one that fails changes nothing."""

    def __init__(self, state: State, mask: np.ndarray | None = None) -> None:
        self.state = state  # variables and fed-back inputs
        self.mask = mask  # a decoder's, so far
        self.shapes: tuple[Shape, ...] | None = None  # of the latest feed, if the next is likely to be like it
        self.repeats = 0
        # While the shapes stay: what runs from this state, and writes that of `following`.
        self.binding: Binding | None = None
        self.following: _Checkpoint | None = None


class Stream:
    """A session's model with a state of its own. Calls from several threads take turns."""

    def __init__(self, loaded: LoadedModel, pairs: Sequence[Pair], last_logits: bool = False) -> None:
        if last_logits and (not loaded.has_logits or any(pair.output.name == LOGITS for pair in pairs)):
            needed = f'tokens as an input, and an output "{LOGITS}" of [batch, positions, tokens] that is not fed back'
            raise ConfigError(f"{loaded.origin}: last_logits: it needs {needed}")
        self._loaded, self._pairs, self._last_logits = loaded, list(pairs), last_logits
        kept = {pair.output.name for pair in self._pairs if pair.is_cache}
        self._returned = [spec.name for spec in loaded.outputs if spec.name not in kept]
        fed = {pair.input.name for pair in self._pairs}
        self._given = [spec.name for spec in loaded.inputs if spec.name not in fed]
        self._required = [name for name in self._given if not (kept and name in DERIVED)]
        self._caches = Caches(kept)
        self._lock = threading.Lock()
        self._now: _Checkpoint | None = None

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, np.ndarray]:
        """As `Session.run`, from the state that the run before left. A run that raises leaves that state as it is."""
        with self._lock:
            now = self._now
            if now and now.binding and (results := now.binding.run(inputs)) is not None:
                self._now = now.following
            else:
                results, self._now = self._run_from(now, inputs)
            return results

    def reset(self) -> None:
        """Go back to the state of a new stream."""
        with self._lock:
            self._now, self._caches = None, Caches(self._caches.outputs)

    def __repr__(self) -> str:
        return f"<neurun_py stream of {self._loaded.origin}>"

    def _run_from(self, now: _Checkpoint | None, inputs: Any) -> tuple[dict[str, np.ndarray], _Checkpoint]:
        if not isinstance(inputs, Mapping) and len(self._required) == 1:
            inputs = {self._required[0]: inputs}
        loaded = self._loaded.taking(inputs)
        is_overridden = loaded is not self._loaded
        # For one token, the plain plans are the same.
        if self._last_logits and not is_one_token(inputs):
            loaded = loaded.with_last_logits()
        completed, mask = self._completed(now, inputs)
        feed, plans, variables = loaded.checked(completed), loaded.plans, loaded.interface.variables
        kept: State = {}
        if loaded.variables:
            state = now.state if now else loaded.variables.initial(feed)
            kept = {name: state[name] for name in variables if name in state}
            plans, arrays = loaded.variables.holding(kept), kept | feed
            feed = {name: arrays[name] for name in plans.specs}
        try:
            results = chain.run(plans, feed, caches=self._caches)
        except InputError:  # a kernel may have refused to overwrite rows of a cache
            results = chain.run(plans, feed)

        # No plan could cut those that come out of a loop.
        is_wide = self._last_logits and results[LOGITS].ndim > 2 and results[LOGITS].shape[-2] > 1
        if is_wide:
            results[LOGITS] = results[LOGITS][..., -1:, :].copy()

        sources = {name: name for name in variables if name in results}  # the output for each part of the state
        for pair in self._pairs:
            name = pair.input.name
            if results[pair.output.name].size or not pair.is_cache:
                sources[name] = pair.output.name
            else:  # a merged encoder-decoder gives the encoder's caches once, and empty ones from then on
                kept[name] = feed[name].copy() if name in inputs else feed[name]
        for name, source in sources.items():
            kept[name] = results[source].copy() if source in self._returned else results[source]
        after = _Checkpoint(kept, mask)

        # A binding would not count a decoder's positions.
        if mask is None and not (is_overridden or is_wide) and self._is_steady(inputs, feed, kept):
            after.shapes = tuple(array.shape for array in feed.values())
            after.repeats = now.repeats + 1 if now and now.shapes == after.shapes else 1
            if after.repeats == RUNS_BEFORE_OWN_BINDING and (binding := plans.own_binding(feed)):
                self._settle(after, binding, sources)
        return {name: results[name] for name in self._returned}, after

    def _is_steady(self, inputs: Any, feed: State, state: State) -> bool:
        """Whether the inputs were just as the model takes them, and the state has kept its shapes."""
        is_plain = type(inputs) is dict and 0 < len(inputs) == len(self._given)
        is_plain = is_plain and all(inputs.get(name) is feed[name] for name in self._given)
        return is_plain and all(name in feed and feed[name].shape == value.shape for name, value in state.items())

    def _completed(self, now: _Checkpoint | None, inputs: Any) -> tuple[dict[str, Any], np.ndarray | None]:
        """The caller's inputs, with those that the stream supplies, and a decoder's mask so far."""
        if not isinstance(inputs, Mapping):
            listed = ", ".join(f'"{printable(name)}"' for name in self._required) or "none"
            raise InputError(f"{self._loaded.origin}: give a dict with an array for each input: {listed}")
        if now:
            state = {pair.input.name: now.state[pair.input.name] for pair in self._pairs}
        else:
            state = first_values(self._loaded, self._pairs, inputs)
        derived, mask = decoder_inputs(self._loaded, self._pairs, inputs, state, now.mask if now else None)
        return state | dict(inputs) | derived, mask

    def _settle(self, checkpoint: _Checkpoint, binding: Binding, sources: Mapping[str, str]) -> None:
        """The state goes to and fro between two sets of arrays, so the latest stays whole while the next is made."""
        checkpoint.state = {name: value.copy() for name, value in checkpoint.state.items()}
        other = _Checkpoint({name: value.copy() for name, value in checkpoint.state.items()})
        for this, following in ((checkpoint, other), (other, checkpoint)):
            held = {name: value for name, value in this.state.items() if name not in self._given}
            targets = [(source, following.state[name]) for name, source in sources.items()]
            this.binding, this.following = binding.keeping(held, targets, self._returned), following
