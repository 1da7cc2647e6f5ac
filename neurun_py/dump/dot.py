"""A plan for Graphviz."""

from neurun_py import wording
from neurun_py.compiler.program import Program
from neurun_py.dump import facts
from neurun_py.dump.diagram import boxes
from neurun_py.errors import printable

LONGEST_NAME = 48


def render(program: Program) -> str:
    lines = [
        "digraph plan {",
        '  node [shape=box, style="filled,rounded", fontname="sans-serif", fontsize=11];',
        '  edge [fontname="sans-serif", fontsize=9, color="#666666"];',
    ]
    for box in boxes(program):
        node = box.step.node if box.step else None
        label = _quoted(box.title, wording.shortened(box.name, LONGEST_NAME), facts.place(node) if node else "")
        reason = f", tooltip={_quoted(node.placement.reason)}" if node and node.placement else ""
        form = ", shape=hexagon, style=filled" if box.is_permute else "" if node else ", shape=ellipse"
        lines.append(f'  {box.key} [label={label}, fillcolor="{box.colour}"{form}{reason}];')
        lines += [f'  {start.key} -> {box.key} [label=" {wording.shape(x.shape)}"];' for start, x in box.arrivals]
    return "\n".join([*lines, "}"])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and entities inside quotes, so those are escaped too."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line
    )
    return '"' + "\\n".join(escaped) + '"'
