"""Run many cases, and print each failure. `--formats F --first N --count 1` repeats one."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from support.fuzzing.campaign import CONFIGS, IN_NUMPY, numbered_case
from support.fuzzing.seeds import SEEDS
from support.fuzzing.worker import FAILED, Worker
from support.tosa import HAS_TOSA


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    available = [format for format in SEEDS if HAS_TOSA or format != "tosa"]
    parser.add_argument("--formats", nargs="+", choices=available, default=available)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=3000, help="for each format")
    parser.add_argument("--in-numpy", action="store_true", help="run on `reference` alone, which compiles nothing")
    parser.add_argument("--keep", type=Path, help="a folder for the files of the cases that fail")
    arguments = parser.parse_args()
    failures = 0
    with Worker() as worker:
        for format in arguments.formats:
            counts = Counter()
            for number in range(arguments.first, arguments.first + arguments.count):
                case = numbered_case(format, number, [IN_NUMPY] if arguments.in_numpy else CONFIGS)
                outcome = worker(case)
                counts[outcome.kind] += 1
                if outcome.kind == FAILED:
                    print(f"--- {format} {number}, with {case.config}\n{outcome.detail}", flush=True)
                    if arguments.keep:
                        case.write(arguments.keep / f"{format}-{number}")
            print(f"=== {format}: {dict(counts)}", flush=True)
            failures += counts[FAILED]
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
