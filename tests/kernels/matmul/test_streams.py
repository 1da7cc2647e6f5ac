"""A product of one row reads several panels at once; how many depends on the processor and on the layer's width."""

import os
import subprocess
import sys

import pytest

from neurun_py.kernels.matmul.planning import choose_tile
from neurun_py.kernels.matmul.tiles import STREAM_LEAD
from neurun_py.simd.target import TARGET
from support.decoders import as_bfloat16
from support.onnx_builder import OnnxBuilder

WIDTHS = (192, 290, 448, 830)


@pytest.mark.parametrize("channels", WIDTHS)
def test_one_row(channels):
    b = OnnxBuilder()
    y = b.MatMul(b.input((1, 400)), as_bfloat16(b.noise(400, channels)))
    b.check(b.Add(y, b.noise(channels)), config={"backends": ["cpu"], "threads": 2})


@pytest.mark.skipif(not STREAM_LEAD, reason="it is about a Xeon")
def test_the_widths_leave_streams_over():
    assert {choose_tile(1, channels, 1).panels for channels in WIDTHS} == {3, 4}


@pytest.mark.skipif(not TARGET.has("avx2", "fma", "f16c"), reason="it needs AVX2")
def test_as_on_a_xeon(request):
    xeon = {"NEURUN_TILES": "avx512", "NEURUN_TARGET": "x86-64-v3"}
    chosen = "one_row or streams_over or 4-32-None-1] or int8-320"
    files = [request.path.with_name(f"test_{name}.py") for name in ("streams", "narrow_weights", "dynamic_layers")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:xdist", *files, "-k", chosen]
    done = subprocess.run(command, env={**os.environ, **xeon}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout
