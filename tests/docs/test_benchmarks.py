"""The benchmarks reach into the package, so a change there must not leave them broken. No time is judged."""

import importlib.util

import pytest

from support.commands import DIGITS, ROOT, python

IMPORT_ALL = """
import importlib, pathlib
for path in sorted(pathlib.Path().glob("*.py")):
    try:
        importlib.import_module(path.stem)
    except ModuleNotFoundError as error:  # a peer that is not installed
        assert not error.name.startswith(("neurun_py", "support")) and not pathlib.Path(error.name + ".py").exists()
"""


def test_every_script_imports():
    outcome = python("-c", IMPORT_ALL, cwd=ROOT / "benchmarks")
    assert outcome.status == 0, outcome.err


def test_the_main_table_has_a_cell_for_each_peer():
    pytest.importorskip("ai_edge_litert")
    peers = ["mnn"] if importlib.util.find_spec("MNN") else []
    settings = "--threads", 1, "--rounds", 1, "--peers", *peers
    outcome = python(ROOT / "benchmarks" / "run.py", DIGITS, *settings)
    assert outcome.status == 0, outcome.err
    header, _, row = (line.split(" | ") for line in outcome.out.splitlines() if line.startswith("|"))
    cells = dict(zip(header, row, strict=True))
    assert float(cells["ratio"]) > 0 and cells["OpenVINO"] == "-" and (cells["MNN"] != "-") == bool(peers)
