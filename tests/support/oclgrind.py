"""The cases of `neurun check` on Oclgrind's simulator: `oclgrind --data-races python -m support.oclgrind TILES WHICH`.

WHICH is `all`, `some` (the first case of each kernel and form), or a fault to plant. Oclgrind reports on stderr.
"""

import logging
import re
import sys
from dataclasses import replace
from pathlib import Path

from neurun_py import conformance
from neurun_py.backends import Group, WeightStore
from neurun_py.backends.opencl import programs, steps, tiles
from neurun_py.backends.registry import BackendSet
from neurun_py.config import Config
from support.opencl import GPU_TILES, fence_buffers

TILES = {
    "gpu": GPU_TILES,
    "avx2": {"width": 8, "rows": 6, "vectors": 2, "work_group": 1, "map_group": 32},
    "avx512": {"width": 16, "rows": 6, "vectors": 4, "work_group": 1, "map_group": 32},
}


def main(tile_name, which):
    logging.disable(logging.WARNING)
    config = replace(Config(), options={"opencl": {"device": "Oclgrind", **TILES[tile_name]}})
    cases, asked, launch = conformance.cases(), set(), steps.Builder.launch
    if which == "barrier":
        programs.LINES.text = programs.LINES.text.replace("barrier(CLK_LOCAL_MEM_FENCE);", "")
        cases = [case for case in cases if case.title == "Softmax"]
    elif which == "slack":
        tiles.Tiles.slack = 1
        cases = cases[:1]

    def noting(builder, source, name, fields, *others, **defines):
        forms = *map(defines.get, ("WINDOWED", "SHARES_DEPTH", "PACKED")), fields.get("pieces", 1) > 1
        asked.add((name, "QUANTIZED" in source.defines, *forms))
        launch(builder, source, name, fields, *others, **defines)

    steps.Builder.launch = noting
    fence_buffers(setattr)
    backend = BackendSet(config=config)["opencl"]
    for case in cases:
        known, graph = set(asked), case.graph()
        if any(map(backend.refusal, graph.nodes)):
            continue
        for nodes in backend.partition(graph, graph.nodes):
            backend.compile(Group(tuple(nodes)), WeightStore())
        if which != "some" or asked != known:
            verdict = conformance.judge(case, backend, 1e-4, config=config)
            assert verdict.status == "passed", (case.title, verdict)
    sources = "".join(path.read_text() for path in Path(programs.__file__).parent.glob("*.cl"))
    unreached = set(re.findall(r"^KERNEL (\w+)", sources, re.MULTILINE)) - {name for name, *_ in asked}
    assert not unreached, unreached


if __name__ == "__main__":
    main(*sys.argv[1:])
