"""Places for the boxes of a diagram: in layers from top to bottom, with a lane for each edge that skips layers."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from neurun_py.dump.diagram import Box

BOX_WIDTH, BOX_HEIGHT = 264, 38
LAYER_HEIGHT = 58
GAP = 14


@dataclass(eq=False)
class Spot:
    """A box, or with none a point through which edges pass. `x` is its centre."""

    box: Box | None
    layer: int
    above: list["Spot"] = field(default_factory=list)
    x: float = 0

    @property
    def width(self) -> int:
        return BOX_WIDTH if self.box else 0

    @property
    def top(self) -> int:
        return GAP + self.layer * LAYER_HEIGHT


def arrange(boxes: list[Box]) -> list[Spot]:
    layers: dict[int, list[Spot]] = {}
    # A box's own spot, then the lane below it, which all edges from that box share.
    trails: dict[Box, list[Spot]] = {}
    for box, layer in _layers(boxes).items():
        spot = Spot(box, layer)
        for start in dict.fromkeys(start for start, _ in box.arrivals):
            trail = trails[start]
            while trail[-1].layer < layer - 1:
                trail.append(Spot(None, trail[-1].layer + 1, [trail[-1]]))
                layers.setdefault(trail[-1].layer, []).append(trail[-1])
            spot.above.append(trail[layer - 1 - trail[0].layer])
        trails[box] = [spot]
        layers.setdefault(layer, []).append(spot)
    for _, row in sorted(layers.items()):
        _spread(row)
    spots = [spot for _, row in sorted(layers.items()) for spot in row]
    left = min((spot.x - spot.width / 2 for spot in spots), default=0)
    for spot in spots:
        spot.x += GAP - left
    return spots


def _layers(boxes: list[Box]) -> dict[Box, int]:
    """Each box as high as it can be, but for an input, which stands right above its first user."""
    layers: dict[Box, int] = {}
    first_use: dict[Box, int] = {}
    for box in boxes:
        layers[box] = 1 + max((layers[start] for start, _ in box.arrivals), default=-1)
        for start, _ in box.arrivals:
            first_use[start] = min(first_use.get(start, layers[box]), layers[box])
    return {box: layer if box.arrivals else first_use.get(box, 1) - 1 for box, layer in layers.items()}


def _wish(spot: Spot) -> float:
    boxes = [above for above in spot.above if above.box] or spot.above
    return fmean(above.x for above in boxes) if boxes else 0


def _spread(row: list[Spot]) -> None:
    """Put each spot as near below what feeds it as its neighbours allow. Lanes give way to boxes."""
    row.sort(key=_wish)
    # Where branches join, the graph returns to the middle. Otherwise a long one drifts ever further sideways.
    joined = sum(spot.box is not None for spot in row) == 1 and any(len(spot.above) > 1 for spot in row)
    drift = _wish(next(spot for spot in row if spot.box)) if joined else 0
    offsets = [0.0]
    for before, after in pairwise(row):
        offsets.append(offsets[-1] + (before.width + after.width) / 2 + GAP)
    # Runs of spots that touch move as one, to the weighted mean of their wishes: (weight, position, length).
    runs: list[tuple[float, float, int]] = []
    for spot, offset in zip(row, offsets, strict=True):
        weight, position, length = 1 if spot.box else 1e-6, _wish(spot) - drift - offset, 1
        while runs and runs[-1][1] > position:
            other, its_position, its_length = runs.pop()
            position = (weight * position + other * its_position) / (weight + other)
            weight, length = weight + other, length + its_length
        runs.append((weight, position, length))
    positions = (position for _, position, length in runs for _ in range(length))
    for spot, offset, position in zip(row, offsets, positions, strict=True):
        spot.x = round(position + offset)
