"""Count the bytes permuted with and without the passes, with convolutions on `acl_like` and the rest on `cpu`."""

import argparse

from models import cases

import neurun_py
from neurun_py.passes.pipeline import AFTER_LOWERING

MIXED = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like", "DepthwiseConv2D": "acl_like"}}
BASELINE = {**MIXED, "optimize": False, "passes": {"fold_constants": True}}
LAYOUT_PASSES = {**BASELINE, "passes": dict.fromkeys(["fold_constants", *(p.name for p in AFTER_LOWERING)], True)}


def line(name: str, before: int, *after: int) -> str:
    cells = [f"{nbytes:,} | {f'{1 - nbytes / before:.1%}' if before else '-'}" for nbytes in after]
    return f"| {name} | {before:,} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["_f32.tflite", "_f16.tflite"], help="files, or parts of names")
    print("| model | baseline, bytes | layout passes | removed | all passes | removed |\n|---|--:|--:|--:|--:|--:|")
    rows = []
    for case in cases(parser.parse_args().models):
        shapes = {name: array.shape for name, array in case.feed().items()}
        sessions = (neurun_py.load(case.path, config, shapes=shapes) for config in (BASELINE, LAYOUT_PASSES, MIXED))
        rows.append([session.describe()["permuted_bytes"] for session in sessions])
        print(line(case.name, *rows[-1]))
    print(line("all", *map(sum, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
