"""A run's outputs in brief: the best classes, the objects found, or a few statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neurun_py.cli import console, labels
from neurun_py.errors import InputError, printable
from neurun_py.executable.specs import TensorSpec

SHOWN_IN_FULL = 8
Summary = dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """How to read a model's outputs."""

    specs: Sequence[TensorSpec]
    labels: Sequence[str]
    top: int
    labels_origin: str | None = None  # where the user named a file, which must then fit
    detector: Sequence[str] = ()  # the names of the boxes, classes, scores and count, where the model has them

    def summarise(self, outputs: Mapping[str, np.ndarray]) -> Summary:
        tensors = {spec.name: self._tensor(spec, outputs[spec.name]) for spec in self.specs}
        if self.detector:
            return {"outputs": tensors, "detections": self._detections(*(outputs[name][0] for name in self.detector))}
        if self.labels_origin and not any(self._names(array) for array in outputs.values()):
            shapes = ", ".join(str(list(array.shape)) for array in outputs.values())
            raise InputError(f"{self.labels_origin}: its {len(self.labels)} labels fit no output; those are {shapes}")
        return {"outputs": tensors}

    def _names(self, array: np.ndarray) -> Sequence[str] | None:
        """The labels for an output of scores, or for one of class indices."""
        if self.labels and array.size == 1 and array.dtype.kind == "i" and 0 <= array.item() < len(self.labels):
            return self.labels
        return labels.fitted(self.labels, _rows(array).shape[1]) if self.labels else None

    def _tensor(self, spec: TensorSpec, array: np.ndarray) -> Summary:
        summary: Summary = {"dtype": str(array.dtype), "shape": list(array.shape)}
        real = np.abs(array) if array.dtype.kind == "c" else array
        if spec.quantization and spec.quantization.axis is None:
            real = (array.astype(np.float64) - spec.quantization.zero_point) * spec.quantization.scale
        names, rows = self._names(array), _rows(real)
        most_rows = SHOWN_IN_FULL if names or array.ndim == 2 else 1
        if array.size <= SHOWN_IN_FULL:
            summary["values"] = [_number(value) for value in real.ravel()]
        else:
            with np.errstate(all="ignore"):
                summary |= {name: _number(getattr(real, name)()) for name in ("min", "max", "mean")}
        if names and array.size == 1 and real.dtype.kind == "i":
            summary["label"] = names[array.item()]
        elif real.dtype.kind == "f" and rows.shape[1] > 1 and 0 < len(rows) <= most_rows:
            summary["top"] = [
                [_class(int(index), row[index], names) for index in np.argsort(-row, kind="stable")[: self.top]]
                for row in rows
            ]
        return summary

    def _detections(self, boxes: np.ndarray, classes: np.ndarray, scores: np.ndarray, count: float) -> list[Summary]:
        found = list(zip(boxes, classes, scores, strict=False))[: min(int(count), self.top)]
        return [_class(int(kind), score, self.labels) | {"box": list(map(_number, box))} for box, kind, score in found]


def _rows(array: np.ndarray) -> np.ndarray:
    """Scores as [batch, classes], where the classes lie along the last axis that is longer than 1."""
    classes = next((extent for extent in reversed(array.shape) if extent > 1), 1)
    return array.reshape(-1, classes)


def _number(value: np.generic) -> float | int | bool | str:
    """A value that JSON can hold."""
    plain = value.item()
    if isinstance(plain, float):
        return float(f"{plain:.7g}") if math.isfinite(plain) else str(plain)
    return plain


def _class(index: int, score: np.generic, names: Sequence[str] | None) -> Summary:
    label = {"label": names[index]} if names and 0 <= index < len(names) and names[index] else {}
    return {"class": index, **label, "score": _number(score)}


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _ranking(entries: Sequence[Summary]) -> list[str]:
    rows = [
        ["", f"class {e['class']}", _short(e["score"]), printable(e.get("label", "")), _box(e.get("box"))]
        for e in entries
    ]
    return [console.table(rows, "<<<<<")] if rows else []


def _box(box: Sequence[float] | None) -> str:
    sides = ("top", "left", "bottom", "right")
    return " ".join(f"{side} {float(value):.3f}" for side, value in zip(sides, box or (), strict=False))


def _statistics(tensor: Summary) -> str:
    if "values" in tensor:
        label = f" {printable(tensor['label'])}" if "label" in tensor else ""
        return f"[{', '.join(map(_short, tensor['values']))}]{label}"
    return ", ".join(f"{name} {_short(tensor[name])}" for name in ("min", "max", "mean"))


def as_text(summary: Summary) -> str:
    lines = []
    for name, tensor in summary["outputs"].items():
        lines.append(f"{printable(name)}: {tensor['dtype']}{tensor['shape']}  {_statistics(tensor)}")
        for row, ranking in enumerate([] if "detections" in summary else tensor.get("top", [])):
            lines += [f"  row {row}"] * (len(tensor["top"]) > 1) + _ranking(ranking)
    if "detections" in summary:
        lines += ["detections:", *_ranking(summary["detections"])]
    return "\n".join(lines)


def as_line(summary: Summary) -> str:
    """One run among many."""
    rankings = [tensor["top"][0] for tensor in summary["outputs"].values() if "top" in tensor]
    if "detections" not in summary and not rankings:
        return "; ".join(f"{printable(name)}: {_statistics(tensor)}" for name, tensor in summary["outputs"].items())
    entries = summary.get("detections", rankings[0] if rankings else [])
    return "\t".join(f"{printable(e.get('label', 'class ' + str(e['class'])))}\t{_short(e['score'])}" for e in entries)
