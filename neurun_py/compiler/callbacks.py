"""The steps that run in Python: those of `reference`, of plug-ins and of devices. They live only in this process."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from neurun_py.backends.registry import blamed_on
from neurun_py.compiler.plan import Plan, PlannedStep
from neurun_py.compiler.shaped_steps import Shaped
from neurun_py.config.backend_names import BUILT_IN
from neurun_py.contract import CompiledStep, Memory
from neurun_py.errors import BackendError, InputError, NeurunError
from neurun_py.executable.records import Sizes, Stretch, View
from neurun_py.ir import HOST, Operand, ops


def last_uses(steps: Sequence[PlannedStep]) -> dict[int, list[Operand]]:
    """By the number of a step, the operands outside the host's memory that no later step reads."""
    last = {
        operand: number
        for number, step in enumerate(steps)
        for operand in (*step.group.inputs, *step.group.outputs)
        if operand.memory != HOST
    }
    ending: dict[int, list[Operand]] = {}
    for operand, number in last.items():
        ending.setdefault(number, []).append(operand)
    return ending


class Handles(dict[Operand, Any]):
    """The operands in the backends' own memories.

    A step may return a handle that it was given, as a reshape would. It is still released just once.
    """

    def __init__(self, steps: Sequence[PlannedStep]) -> None:
        self._homes: dict[Operand, Memory] = {x: s.device for s in steps if s.device for x in s.group.outputs}

    def release(self, operand: Operand) -> None:
        handle = self.pop(operand)
        for other, kept in self.items():
            if kept is handle and other.memory == operand.memory:
                return
        self._homes[operand].release(handle)


class PythonSteps:
    """See `records.PythonSteps`."""

    def __init__(self, plan: Plan, views: Mapping[Operand, View]) -> None:
        self._plan, self._views, self._ending = plan, views, last_uses(plan.steps)

    def __call__(self) -> "PlanCallbacks":
        return PlanCallbacks(self._plan, self._views, self._ending)

    def serves(self, sizes: Sizes) -> bool:
        return not self._plan.shaped or self._plan.shaped.for_shapes(sizes) is not None


class PlanCallbacks:
    """See `records.Callbacks`."""

    def __init__(self, plan: Plan, views: Mapping[Operand, View], ending: Mapping[int, Sequence[Operand]]) -> None:
        self._plan, self._views, self._ending = plan, views, ending
        self._handles = Handles(plan.steps)
        self._shaped: Shaped | None = None  # keeps its uploads for as long as its steps are bound

    def bind(self, sizes: Sizes) -> None:
        if self._plan.shaped:
            self._shaped = self._plan.shaped.for_shapes(sizes)
            if not self._shaped:
                raise BackendError(f"{self._plan.graph.origin}: a backend gave two answers for the same shapes")

    def bound(self, step: int, view: Callable[[View], np.ndarray]) -> Stretch:
        planned = self._plan.steps[step]
        handles, function, group, backend = self._handles, planned.step, planned.group, _culprit(planned)
        if self._shaped:
            function = self._shaped.steps.get(group, function)
        assert not isinstance(function, CompiledStep)
        inputs, outputs, ending = group.inputs, group.outputs, self._ending.get(step, ())
        views = {x: view(self._views[x]) for x in (*inputs, *outputs) if x.memory == HOST}
        for operand in set(inputs).intersection(views):
            views[operand].flags.writeable = False
        origin = self._plan.graph.origin
        where = f"{planned.node} of {origin}"

        # Entering `blamed_on` costs as much as queueing a kernel, so that waits until something has failed.
        def run() -> None:
            try:
                results = list(function(*[views[x] if x in views else handles[x] for x in inputs]))
            except (Exception, SystemExit) as error:
                if isinstance(error, InputError) and backend in BUILT_IN:
                    raise InputError(f"{origin}: {error}") from None
                with blamed_on(backend, f"failed on {where}"):
                    raise
            if len(results) != len(outputs):
                raise BackendError(f"{backend} gave {len(results)} results for {where}, not {len(outputs)}")
            for operand, result in zip(outputs, results):  # noqa: B905
                if operand not in views:
                    handles[operand] = result
                    continue
                array, target = np.asarray(result), views[operand]
                if (array.shape, array.dtype) != (target.shape, target.dtype):
                    wanted = operand.type.with_shape(target.shape)
                    raise BackendError(f"{backend} gave {array.dtype}{list(array.shape)} for {where}, not {wanted}")
                target[...] = array
            try:
                for operand in ending:
                    handles.release(operand)
            except (Exception, SystemExit):
                with blamed_on(backend, f"failed to release an operand of {where}"):
                    raise

        return run

    def wait(self, step: int) -> None:
        planned = self._plan.steps[step]
        if planned.device:
            try:
                planned.device.wait()
            except (Exception, SystemExit):
                with blamed_on(_culprit(planned), f"failed on {planned.node} of {self._plan.graph.origin}"):
                    raise

    def release(self) -> None:
        """Handles are left only by a run that failed, whose own error is the one to report."""
        for operand in list(self._handles):
            with contextlib.suppress(Exception):
                self._handles.release(operand)

    def traced_back(self, error: BackendError, again: Callable[[], Sequence[tuple[int, Stretch]]]) -> BackendError:
        """Queued work fails at whichever later step waits for it. A second run, which waits after each, finds it."""
        if all(not step.device or type(step.device).wait is Memory.wait for step in self._plan.steps):
            return error
        self.release()
        for step, stretch in again():
            try:
                if stretch():
                    break
            except NeurunError:
                break
            try:
                self.wait(step)
            except BackendError as found:
                # A device that fails even to copy is lost, and can tell no more.
                return found if self._plan.steps[step].backend else error
        return error


def _culprit(planned: PlannedStep) -> str:
    """The backend whose code a Python step runs."""
    op = planned.node.op
    if isinstance(op, ops.Permute):
        ends = zip((op.source, op.target), (planned.node.inputs[0], planned.node.output), strict=True)
        return " or ".join(dict.fromkeys(name for name, operand in ends if operand.memory != HOST))
    return str(planned.backend)
