"""What every benchmark shares: its command line, and its Markdown table."""

import argparse
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The tests' builders of models, and the samples, serve the benchmarks too.
sys.path += [str(ROOT / "tests"), str(ROOT / "samples")]


def parser(
    description: str | None,
    names: Collection[str] = (),
    models: bool = False,
    threads: Sequence[int] = (),
    rounds: int = 0,
) -> argparse.ArgumentParser:
    """A parser with those of the usual arguments that are given a default here.

    `names` are the cases to choose from, by default all. `models` are patterns for `models.cases`.
    """

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(names)}")
        return name

    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if names:
        listed = f"of {', '.join(names)} (default: all)"
        made.add_argument("names", nargs="*", type=known, default=list(names), metavar="NAME", help=listed)
    if models:
        made.add_argument("models", nargs="*", help="files, or parts of the names of the shared and large models")
    if threads:
        made.add_argument("--threads", type=count, nargs="+", default=list(threads), help="default: %(default)s")
    if rounds:
        made.add_argument("--rounds", type=count, default=rounds, help="default: %(default)s")
    return made


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it takes a count of 1 or more")
    return int(text)


class Table:
    """Prints each row as it comes, since a benchmark may run for long."""

    def __init__(self, *header: str) -> None:
        self._columns = len(header)
        print()
        self.row(*header)
        print("|---" * len(header) + "|", flush=True)

    def row(self, *cells: object) -> None:
        """A float has two decimals, None is a dash, and cells that are left out stay empty."""
        texts = ["-" if x is None else f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells]
        print("|", " | ".join(texts + [""] * (self._columns - len(texts))), "|", flush=True)


def milliseconds(seconds: float) -> str:
    """Three digits, or all before the point."""
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"
