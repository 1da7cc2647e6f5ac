"""A decoder that gives its logits for the last position only. A pass then drops the work on the others."""

from dataclasses import replace

from neurun_py.executable.interface import LOGITS
from neurun_py.frontends.model import Binding, Model, Stage
from neurun_py.ir import ops


class LastLogits(Model):
    """It stands for `model` where plans are made. Logits that a loop or a branch on data gives stay whole."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.origin, self.inputs, self.outputs, self.carried = model.origin, model.inputs, model.outputs, model.carried

    def first_stage(self, binding: Binding) -> Stage:
        stage = self._model.first_stage(binding)
        graph, inner = stage.graph, list(stage.inner)
        logits = graph.outputs.get(LOGITS)
        # A later node may need all of them.
        is_final = not any(spec.name == LOGITS for model in inner for spec in model.inputs) and not stage.controls
        if logits and is_final and LOGITS not in graph.counts and len(logits.shape) > 2 and logits.shape[-2] > 1:
            *batch, positions, tokens = logits.shape
            starts, steps = (*[0] * len(batch), positions - 1, 0), (1,) * len(logits.shape)
            last = graph.add(ops.Slice(starts=starts, sizes=(*batch, 1, tokens), steps=steps), [logits], implied=True)
            graph.set_output(LOGITS, last.output)
        if stage.rest is not None and any(spec.name == LOGITS for spec in inner[stage.rest].outputs):
            inner[stage.rest] = LastLogits(inner[stage.rest])
        return replace(stage, inner=inner)
