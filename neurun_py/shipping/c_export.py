"""A model for C: one plan of fixed shapes on one thread, whose state is passed in and out."""

from typing import Any

import numpy as np

from neurun_py.compiler.linking import link
from neurun_py.dump import facts
from neurun_py.errors import ConfigError, UnsupportedError, printable
from neurun_py.executable.formulas import spelled
from neurun_py.executable.ranges import Feed
from neurun_py.runtime import chain, processor
from neurun_py.runtime.plans import Chosen, placeholder
from neurun_py.session.loaded import LoadedModel
from neurun_py.session.ranges import at_end
from neurun_py.shipping.c_header import Tensor, header
from neurun_py.shipping.c_object import object_file
from neurun_py.shipping.orders import Order
from neurun_py.shipping.recording import RecordingCatalog, check_compiled, check_values_matter, compiler_for, loaded_for


def make(order: Order) -> tuple[str, bytes]:
    """The header and the object."""
    loaded, ranges = loaded_for(order, catalog := RecordingCatalog(compiler_for(order, 1)))
    origin, shapes = loaded.origin, at_end(ranges, 0)
    if moving := [name for name, shape in at_end(ranges, 1).items() if shape != shapes[name]]:
        raise ConfigError(f'{origin}: input "{printable(moving[0])}": an object for C takes one shape, not a range')
    values = loaded.checker.values(order.values, shapes)
    feed = {spec.name: values.get(spec.name, placeholder(shapes[spec.name], spec.dtype)) for spec in loaded.inputs}
    state, chosen = _plan(loaded, feed, values)
    check_values_matter(order, catalog)
    check_compiled(compiled := chosen.plan.compiled.get())

    executable = link(compiled.program.plan, all_in_arena=True)
    slots = executable.formulas.evaluate(chosen.sizes)
    assert slots is not None
    specs = {spec.name: spec for spec in loaded.inputs}
    inputs = [
        Tensor(
            name,
            x.dtype,
            x.shape,
            (name in specs and specs[name].quantization) or None,
            state.get(name),
            name in chosen.plan.by_value,
        )
        for name, x in (feed | state).items()
    ]
    by_name = {y.name: y for y in executable.outputs}
    counts = [y.counted[1] for y in executable.outputs if y.counted]
    written = [by_name[name] for name in dict.fromkeys([*(spec.name for spec in loaded.outputs), *counts, *state])]
    outputs = [
        Tensor(y.name, y.dtype, tuple(map(slots.item, y.shape)), y.quantization, counted=y.counted) for y in written
    ]
    failures = {
        number: spelled(step.failure, slots) or facts.step_title(planned)
        for number, (step, planned) in enumerate(zip(executable.steps, compiled.program.plan.steps, strict=True), 1)
        if step.failure
    }
    constants = {name: values[name] for name in chosen.plan.by_value}
    text = header(order.name, processor.target(), inputs, outputs, failures)
    return text, object_file(order.name, executable, slots, inputs, written, constants)


def _plan(loaded: LoadedModel, feed: Feed, values: Feed) -> tuple[dict[str, np.ndarray], Chosen]:
    """The first values of the variables, and the one plan that serves each run."""
    origin, plans, state = loaded.origin, loaded.plans, dict[str, Any]()
    if loaded.variables:
        state = loaded.variables.initial(feed)
        state = {name: state[name] for name in loaded.interface.variables if name in state}
        plans = loaded.variables.holding(state)
    arrays = {**state, **feed}
    chosen = plans.choose({name: arrays[name] for name in plans.specs})
    if lacking := [printable(name) for name in chosen.plan.by_value if name not in values]:
        raise ConfigError(
            f'{origin}: the value of "{lacking[0]}" decides its plan; give it as --input {lacking[0]}=VALUE'
        )
    if chosen.plan.executable.inner or chosen.plan.executable.sequences:
        cause = "a shape, a branch or a loop in it depends on data, which an object for C cannot hold"
        raise UnsupportedError(
            f"{origin}: {cause}; --outputs cuts the model before that, and `neurun compile` takes it whole"
        )
    results = dict(chain.likely_results(chosen))
    for name in loaded.interface.variables:
        if (
            name not in state
            or name not in results
            or (results[name].shape, results[name].dtype) != (state[name].shape, state[name].dtype)
        ):
            raise UnsupportedError(
                f"{origin}: {printable(name)} has no first value or changes its shape, so C cannot pass it along"
            )
    return state, chosen
