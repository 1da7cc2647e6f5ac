"""A model's first ever run: from the start of a process with an empty kernel cache to its first result."""

import os
import sys
import tempfile

from footprint import footprint
from models import cases


def main() -> None:
    print("| model | first run, s |\n|---|---|")
    for case in cases(sys.argv[1:]):
        with tempfile.TemporaryDirectory() as os.environ["NEURUN_CACHE_DIR"]:
            seconds, _ = footprint("neurun", case.path, 2, case.feed(), repeats=1)
        print(f"| {case.name} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
