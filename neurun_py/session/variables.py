"""The plans of a model whose variables carry over from run to run: for a stream, and for the adapters."""

from collections.abc import Mapping, Sequence

import numpy as np

from neurun_py.executable.interface import Variant
from neurun_py.executable.ranges import Feed
from neurun_py.executable.specs import TensorSpec
from neurun_py.runtime.plans import Plans
from neurun_py.session.catalog import Catalog

State = dict[str, np.ndarray]
# Runs with the same shapes, after which an arena of the caller's own is likely to repay the time to bind it.
RUNS_BEFORE_OWN_BINDING = 3


class Variables:
    """A variable that has no value yet is no input, so there are plans for each set that has values."""

    def __init__(self, catalog: Catalog, variant: Variant, inputs: Sequence[TensorSpec]) -> None:
        """For `inputs`, see `Catalog.plans`."""
        self._catalog, self._variant, self._inputs = catalog, variant, inputs
        self._plans: dict[tuple[tuple[str, str], ...], Plans] = {}

    def initial(self, feed: Feed) -> State:
        """Those that have a value before a first run on this feed."""
        catalog, variant = self._catalog, self._variant._replace(last_logits=False)
        interface, shapes = catalog.interface(variant), {name: array.shape for name, array in feed.items()}
        is_resized = interface.resizable and any(shapes[spec.name] != spec.shape for spec in interface.inputs)
        name = "initial state", variant, is_resized
        return dict(catalog.fact(name, lambda: catalog.compiler.model(variant).initial_state(shapes)))

    def holding(self, variables: Mapping[str, np.ndarray]) -> Plans:
        state = tuple(sorted([(name, value.dtype.str) for name, value in variables.items()]))
        if state not in self._plans:
            self._plans.setdefault(state, self._catalog.plans(self._variant._replace(state=state), self._inputs))
        return self._plans[state]
