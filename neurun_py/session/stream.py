"""What `Session.stream` returns."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neurun_py.errors import InputError, printable
from neurun_py.ir import Shape
from neurun_py.runtime.outside import Caches
from neurun_py.runtime.resident import Resident
from neurun_py.session import chain
from neurun_py.session.feedback import DERIVED, decoder_inputs, first_values, pairs_of
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.variables import RUNS_BEFORE_RESIDENT, State, VariablePlans, resident_for
from neurun_py.simd import aligned


@dataclass(slots=True)
class _Moment:
    """A stream between two runs. A run ends by putting another in its place, so one that fails changes nothing."""

    state: State  # variables and fed-back inputs
    mask: np.ndarray | None = None  # a decoder's, so far
    shapes: tuple[Shape, ...] | None = None  # of the latest run's inputs, if those were arrays as the model takes them
    repeats: int = 0
    # While the shapes stay: one compiled call from this state to that of `following`, and the arena's views.
    advance: Callable[[], int] | None = None
    following: Any = None
    inputs: list[tuple[str, Shape, np.dtype, np.ndarray]] = field(default_factory=list)
    outputs: list[tuple[str, np.ndarray]] = field(default_factory=list)


class Stream:
    """A session's model with a state of its own. Calls from several threads take turns."""

    def __init__(self, loaded: LoadedModel, plans: VariablePlans | None, feedback: Mapping[str, str] | None) -> None:
        self._loaded, self._plans = loaded, plans
        self._pairs = pairs_of(loaded, feedback)
        kept = {pair.output.name for pair in self._pairs if pair.is_cache}
        self._returned = [spec.name for spec in loaded.outputs if spec.name not in kept]
        fed = {pair.input.name for pair in self._pairs}
        self._given = [spec.name for spec in loaded.inputs if spec.name not in fed]
        self._required = [name for name in self._given if not (kept and name in DERIVED)]
        self._caches = Caches(kept)
        self._lock = threading.Lock()
        self._now: _Moment | None = None

    def run(self, inputs: Mapping[str, Any] | Any) -> dict[str, np.ndarray]:
        """As `Session.run`, from the state that the run before left. A run that raises leaves that state as it is."""
        with self._lock:
            now = self._now
            if now is not None and now.advance is not None:
                given = inputs if type(inputs) is dict else {now.inputs[0][0]: inputs}
                for name, shape, dtype, view in now.inputs:
                    array = given.get(name)
                    if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                        break
                    view[...] = array
                else:
                    # A call that fails is made again below, where its error is put into words.
                    if len(given) == len(now.inputs) and not now.advance():
                        results = {}
                        for name, view in now.outputs:
                            results[name] = view.copy()
                        self._now = now.following
                        return results
            results, self._now = self._run_from(now, inputs)
            return results

    def reset(self) -> None:
        """Go back to the state of a new stream."""
        with self._lock:
            self._now, self._caches = None, Caches(self._caches.outputs)

    def __repr__(self) -> str:
        return f"<neurun_py stream of {self._loaded.model.origin}>"

    def _run_from(self, now: _Moment | None, inputs: Any) -> tuple[dict[str, np.ndarray], _Moment]:
        if not isinstance(inputs, Mapping) and len(self._required) == 1:
            inputs = {self._required[0]: inputs}
        loaded = self._loaded.taking(inputs)
        completed, mask = self._completed(now, inputs)
        feed, model, plans = loaded.checked(completed), loaded.model, loaded.plans
        state = now.state if now else model.initial_state({name: array.shape for name, array in feed.items()})
        kept = {name: state[name] for name in model.variables if name in state}
        if self._plans:
            plans, arrays = self._plans.holding(kept), kept | feed
            feed = {spec.name: arrays[spec.name] for spec in plans.model.inputs}
        try:
            results = chain.run(plans, feed, caches=self._caches)
        except InputError:  # a kernel may have refused to overwrite rows of a cache
            results = chain.run(plans, feed)

        sources = {name: name for name in model.variables if name in results}  # the output for each part of the state
        for pair in self._pairs:
            name = pair.input.name
            if results[pair.output.name].size or not pair.is_cache:
                sources[name] = pair.output.name
            else:  # a merged encoder-decoder gives the encoder's caches once, and empty ones from then on
                kept[name] = feed[name].copy() if name in inputs else feed[name]
        for name, source in sources.items():
            kept[name] = results[source].copy() if source in self._returned else results[source]
        moment = _Moment(kept, mask)

        is_plain = type(inputs) is dict and 0 < len(inputs) == len(self._given)
        is_plain = is_plain and all(inputs.get(name) is feed[name] for name in self._given)
        # The compiled call would not count a decoder's positions.
        if (
            is_plain
            and mask is None
            and all(name in feed and feed[name].shape == value.shape for name, value in kept.items())
        ):
            moment.shapes = tuple(array.shape for array in feed.values())
            moment.repeats = now.repeats + 1 if now and now.shapes == moment.shapes else 1
            if moment.repeats == RUNS_BEFORE_RESIDENT and (resident := resident_for(plans, feed)):
                self._settle(moment, resident, sources)
        return {name: results[name] for name in self._returned}, moment

    def _completed(self, now: _Moment | None, inputs: Any) -> tuple[dict[str, Any], np.ndarray | None]:
        """The caller's inputs, with those that the stream supplies, and a decoder's mask so far."""
        if not isinstance(inputs, Mapping):
            listed = ", ".join(f'"{printable(name)}"' for name in self._required) or "none"
            raise InputError(f"{self._loaded.model.origin}: give a dict with an array for each input: {listed}")
        if now:
            state = {pair.input.name: now.state[pair.input.name] for pair in self._pairs}
        else:
            state = first_values(self._loaded, self._pairs, inputs)
        derived, mask = decoder_inputs(self._loaded, self._pairs, inputs, state, now.mask if now else None)
        return state | dict(inputs) | derived, mask

    def _settle(self, moment: _Moment, resident: Resident, sources: Mapping[str, str]) -> None:
        """The state goes to and fro between two sets of arrays, so the latest stays whole while the next is made."""
        moment.state = {name: aligned(value) for name, value in moment.state.items()}
        other = _Moment({name: aligned(value) for name, value in moment.state.items()})
        views = [(name, resident.inputs[name]) for name in self._given]
        for this, following in ((moment, other), (other, moment)):
            held = {name: value for name, value in this.state.items() if name not in self._given}
            targets = [(source, following.state[name]) for name, source in sources.items()]
            this.advance, this.following = resident.call(held, targets), following
            this.inputs = [(name, view.shape, view.dtype, view) for name, view in views]
            this.outputs = [(name, resident.outputs[name]) for name in self._returned]
