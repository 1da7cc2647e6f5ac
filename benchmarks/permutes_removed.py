"""Count the bytes permuted with and without the passes, with convolutions on `acl_like` and the rest on `cpu`."""

import argparse

from models import cases

import neurun_py

MIXED = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like", "DepthwiseConv2D": "acl_like"}}
BASELINE = {**MIXED, "optimize": False, "passes": {"fold_constants": True}}


def line(name: str, before: int, after: int) -> str:
    return f"| {name} | {before:,} | {after:,} | {f'{1 - after / before:.1%}' if before else '-'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["_f32.tflite", "_f16.tflite"], help="files, or parts of names")
    print("| model | bytes without the passes | with them | removed |\n|---|--:|--:|--:|")
    rows = []
    for case in cases(parser.parse_args().models):
        shapes = {name: array.shape for name, array in case.feed().items()}
        sessions = (neurun_py.load(case.path, config, shapes=shapes) for config in (BASELINE, MIXED))
        rows.append([session.describe()["permuted_bytes"] for session in sessions])
        print(line(case.name, *rows[-1]))
    print(line("all", *map(sum, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
