"""A plan as one page that needs no other file: the graph, each step's reason and cost, and the arena over time."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from string import Template

from neurun_py import wording
from neurun_py.compiler.program import Program
from neurun_py.dump import facts, text
from neurun_py.dump.diagram import END_COLOUR, Box, boxes
from neurun_py.dump.layers import BOX_HEIGHT, BOX_WIDTH, GAP, Spot, arrange
from neurun_py.errors import printable

SCRATCH_COLOUR = "#8a8f98"


def render(program: Program, measured: Sequence[float] | None = None) -> str:
    """`measured` has the seconds of each step. Without it, the page shows the cost model's estimates."""
    return _Page(program, measured).html()


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class _Page:
    def __init__(self, program: Program, measured: Sequence[float] | None) -> None:
        self.program, self.plan = program, program.plan
        self.boxes = boxes(program)
        self.steps = [box for box in self.boxes if box.step]
        times = measured or [sum(facts.estimates(program, step).values()) for step in self.plan.steps]
        self.seconds = dict(zip(self.steps, times, strict=True))
        self.kind = "measured" if measured else "estimated"
        self.total = sum(times)
        self.longest = max(times, default=0) or 1

    def html(self) -> str:
        script = _asset("page.js")
        details = {box.key: {"title": box.title, "rows": self._details(box)} for box in self.boxes}
        slowest = max(self.steps, key=self.seconds.__getitem__, default=self.boxes[0])
        return Template(_asset("page.html")).substitute(
            title=escape(printable(Path(self.plan.graph.origin).name)),
            style=_asset("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=json.dumps({"details": details, "first": slowest.key}).replace("<", "\\u003c"),
            legend="".join(self._legend()),
            totals=escape(self._totals()),
            notes="".join(f"<li>{escape(printable(note))}</li>" for note in self.program.lowered.notes),
            kind=self.kind,
            longest=wording.duration(self.longest),
            columns=max(len(self.steps), 1),
            times="\n".join(self._time_bars()),
            arena_size="{}, of which {} live at most".format(
                *map(wording.size, (self.plan.arena_bytes, self.plan.live_bytes))
            ),
            arena="\n".join(self._arena_blocks()),
            graph=self._graph(),
        )

    def _totals(self) -> str:
        moved = wording.size(facts.permuted_bytes(self.program))
        steps, threads = wording.counted(len(self.steps), "step"), wording.counted(self.plan.threads, "thread")
        return f"{steps}, {wording.duration(self.total)} {self.kind}, {moved} permuted, {threads}"

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.total or 1):.1%}"

    def _legend(self) -> Iterator[str]:
        for backend, colour in facts.colours(self.program).items():
            if times := [self.seconds[box] for box in self.steps if box.step and box.step.backend == backend]:
                tally = f"{wording.counted(len(times), 'step')}, {self._share(sum(times))}"
                yield f'<li><b style="background:{colour}">{escape(printable(backend or "permutes"))}</b> {tally}</li>'

    def _details(self, box: Box) -> list[tuple[str, str]]:
        if box.step is None:
            assert box.operand
            return [("Name", box.name), ("Tensor", text.operand_text(self.plan, box.operand))]
        step, seconds = box.step, self.seconds[box]
        rate = f", {facts.flops(step) / seconds / 1e9:.1f} GFLOP/s" if facts.flops(step) and seconds else ""
        rows = [
            ("Runs on", printable(facts.place(step.node)) if step.backend else ""),
            ("Cost", f"{wording.duration(seconds)} {self.kind}, {self._share(seconds)} of all{rate}"),
            ("Method", printable(step.method)),
            *text.explain(step.node),
            *(("Fused", str(node)) for node in step.group.nodes[1:]),
            *(("Input", text.operand_text(self.plan, operand)) for operand in step.group.inputs),
            *(("Constant", str(x.type)) for node in step.group.nodes for x in node.inputs if x.constant),
            *(("Output", text.operand_text(self.plan, operand)) for operand in step.group.outputs),
        ]
        return [row for row in rows if row[1]]

    def _time_bars(self) -> Iterator[str]:
        for column, box in enumerate(self.steps):
            height = 0.04 + 0.96 * self.seconds[box] / self.longest
            yield _cell(box.key, box.colour, column, 1, 0, height)

    def _arena_blocks(self) -> Iterator[str]:
        makers = {x: box for box in self.steps if box.step for x in box.step.group.outputs}
        inputs = {box.operand: box for box in self.boxes if box.operand and not box.arrivals}
        total, last_column = self.plan.arena_bytes or 1, max(len(self.steps) - 1, 0)
        for block in self.plan.blocks:
            first, last = max(block.first, 0), min(max(block.last, 0), last_column)
            owner = self.steps[first] if block.operand is None else makers.get(block.operand) or inputs[block.operand]
            colour = SCRATCH_COLOUR if block.operand is None else owner.colour
            yield _cell(owner.key, colour, first, last - first + 1, block.offset / total, block.nbytes / total)

    def _graph(self) -> str:
        spots = arrange(self.boxes)
        width = max(spot.x + spot.width / 2 for spot in spots) + GAP
        height = max(spot.top for spot in spots) + BOX_HEIGHT + GAP
        edges = "".join(_edge(above, spot) for spot in spots for above in spot.above)
        drawn = "\n".join(self._box(spot.box, spot) for spot in spots if spot.box)
        size = f'width="{width:.0f}" height="{height}" viewBox="0 0 {width:.0f} {height}"'
        return f'<svg id="graph" {size}><path class="edges" d="{edges}"/>\n{drawn}</svg>'

    def _box(self, box: Box, spot: Spot) -> str:
        results = box.step.group.outputs if box.step else [box.operand]
        shape = wording.shape(results[0].shape) if results and results[0] else ""
        cost = wording.duration(self.seconds[box]) if box.step else ""
        name = box.name or (printable(facts.place(box.step.node)) if box.step else "")
        heat = self.seconds.get(box, 0) / self.longest * (BOX_WIDTH - 16)
        kind = "permute" if box.is_permute else "end" if box.colour == END_COLOUR else "step"
        corner = f"{spot.x - BOX_WIDTH / 2:.0f} {spot.top}"
        return (
            f'<g class="box {kind}" data-key="{box.key}" transform="translate({corner})">'
            f'<rect width="{BOX_WIDTH}" height="{BOX_HEIGHT}" fill="{box.colour}"/>'
            f'<path class="heat" d="M8 {BOX_HEIGHT - 3}h{heat:.0f}"/>'
            f'<text class="title" x="10" y="15">{escape(wording.shortened(box.title, 25))}</text>'
            f'<text class="right" x="{BOX_WIDTH - 10}" y="15">{cost}</text>'
            f'<text x="10" y="29">{escape(wording.shortened(name, max(38 - len(shape), 6)))}</text>'
            f'<text class="right" x="{BOX_WIDTH - 10}" y="29">{wording.shortened(shape, 32)}</text></g>'
        )


def _cell(key: str, colour: str, column: int, columns: int, bottom: float, height: float) -> str:
    """A rectangle of a chart that is one unit high, with a column for each step."""
    where = f'x="{column}" width="{columns}" y="{1 - bottom - height:.5f}" height="{height:.5f}"'
    return f'<rect data-key="{key}" {where} fill="{colour}"/>'


def _edge(above: Spot, below: Spot) -> str:
    start = above.top + BOX_HEIGHT
    middle = (start + below.top) / 2
    curve = f"M{above.x:.0f} {start}C{above.x:.0f} {middle:.0f} {below.x:.0f} {middle:.0f} {below.x:.0f} {below.top}"
    return f"{curve}m-3 -5l3 5l3 -5" if below.box else f"{curve}v{BOX_HEIGHT}"
