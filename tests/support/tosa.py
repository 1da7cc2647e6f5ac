"""Arm's TOSA tools, for the tests that need them. They skip where the extra is not installed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

HAS_TOSA = importlib.util.find_spec("tosa_tools") is not None
needs_tosa = pytest.mark.skipif(not HAS_TOSA, reason="the extra neurun-py[tosa] is not installed")

ON_TOSA = {"backends": ["tosa_ref"]}
_TARGET = "--tosa-attach-target=specification_version=1.0 level=8k profiles=pro_int,pro_fp extensions=doubleround"


def run_tool(name, *arguments):
    done = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True)
    assert done.returncode == 0, f"{name}: {done.stderr[:2000].decode(errors='replace')}"
    return done.stdout


def assert_valid(path):
    """MLIR's validator finds the file to be TOSA 1.0 at level 8K."""
    text = path.with_suffix(".mlir")
    run_tool("tosa-translate", "--deserialize", path, "-o", text)
    assert b"tosa." in run_tool("tosa-opt", text, _TARGET, "--tosa-validate=strict-op-spec-alignment")


def converted(model, folder):
    """A .tflite as a .tosa, by tools that we did not write."""
    pytest.importorskip("tosa_converter_for_tflite")
    bytecode, result = folder / "converted.mlirbc", folder / "converted.tosa"
    run_tool("tosa-converter-for-tflite", model, "--bytecode", "-o", bytecode)
    run_tool("tosa-translate", "--serialize", bytecode, "-o", result)
    return result
