"""`neurun cache`: what the cache holds, and a way to clear it."""

import argparse
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from neurun_py.cache import folder
from neurun_py.cli import console
from neurun_py.errors import ConfigError, printable
from neurun_py.session.cached import origin_of


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete all of it; running processes are not harmed")


def execute(arguments: argparse.Namespace) -> int:
    if not (root := folder.root()):
        raise ConfigError("there is no cache: set NEURUN_CACHE_DIR to a folder")
    entries, place = folder.entries(), printable(root)
    if arguments.clear:
        folder.trim(-1)
        if left := folder.entries():
            raise ConfigError(f"{place}: {len(left)} entries could not be deleted, such as {printable(left[0].path)}")
        console.result(f"{place}: {_size(entries)} deleted")
        return 0
    kernels = [entry for entry in entries if entry.path.endswith(".kernel")]
    models: dict[Path, list[folder.Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.used):
        path = Path(entry.path)
        if path.suffix == ".source":
            models[path.with_suffix("")].append(entry)
        elif path.parent.parent == Path(root, folder.MODELS):
            models[path.parent].append(entry)
    lines = [
        f"{place}: {_size(entries)} of at most {folder.most_bytes() / 1e9:g} GB",
        f"{len(kernels)} kernels, {_size(kernels)}",
    ]
    rows = [["size", "executables", "last used", "model"], *map(_row, models, models.values())]
    console.result("\n".join([*lines, "", console.table(rows, ">><<")] if models else lines))
    return 0


def _row(home: Path, entries: Sequence[folder.Entry]) -> list[str]:
    plans = sum(entry.path.endswith(".plan") for entry in entries)
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entries[0].used))
    return [_size(entries), str(plans), used, printable(origin_of(str(home)) or "(a copy of a model's file or data)")]


def _size(entries: Sequence[folder.Entry]) -> str:
    return f"{sum(entry.nbytes for entry in entries) / 1e6:.1f} MB"
