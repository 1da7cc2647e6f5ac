"""Count the bytes permuted with and without the passes, with convolutions on `acl_like` and the rest on `cpu`."""

from collections.abc import Iterator

import common
from models import cases

import neurun_py
from neurun_py.passes.pipeline import AFTER_LOWERING

MIXED = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like", "DepthwiseConv2D": "acl_like"}}
BASELINE = {**MIXED, "optimize": False, "passes": {"fold_constants": True}}
LAYOUT_PASSES = {**BASELINE, "passes": dict.fromkeys(["fold_constants", *(p.name for p in AFTER_LOWERING)], True)}


def cells(before: int, *after: int) -> Iterator[str | None]:
    yield f"{before:,}"
    for nbytes in after:
        yield from (f"{nbytes:,}", f"{1 - nbytes / before:.1%}" if before else None)


def main() -> None:
    patterns = common.parser(__doc__, models=True).parse_args().models or ["_f32.tflite", "_f16.tflite"]
    table, rows = common.Table("model", "baseline, bytes", "layout passes", "removed", "all passes", "removed"), []
    for case in cases(patterns):
        shapes = {name: array.shape for name, array in case.feed().items()}
        sessions = (neurun_py.load(case.path, config, shapes=shapes) for config in (BASELINE, LAYOUT_PASSES, MIXED))
        rows.append([session.describe()["permuted_bytes"] for session in sessions])
        table.row(case.name, *cells(*rows[-1]))
    table.row("all", *cells(*map(sum, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
