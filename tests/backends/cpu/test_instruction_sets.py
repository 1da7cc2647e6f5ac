"""Other machines' register tiles run here, and other machines' instructions at least compile."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SAMPLE = "convolution[0] or depthwise[1] or winograd[shape0 or channel_pad or fully_connected[23"
ON_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it needs an x86 processor")


@pytest.mark.parametrize(
    "variables",
    [
        {"NEURUN_TILES": "avx512"},
        {"NEURUN_TILES": "avx2"},
        {"NEURUN_TILES": "neon"},
        pytest.param({"NEURUN_TARGET": "x86-64"}, marks=ON_X86),
    ],
    ids=["avx512", "avx2", "neon", "sse2"],
)
def test_tiles(variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:xdist", HERE / "test_float_layers.py", "-k", SAMPLE]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout


ASSEMBLE = """
import sys
from neurun_py.compiler.program import build_program
from neurun_py.simd import block, codegen, jit
from support.ir_graphs import Net

net = Net()
plan = build_program(net.done(net.dense(net.input(12, 32), 61)), {"backends": ["cpu"], "precision": sys.argv[1]}).plan
(product,) = [word for word in plan.arena.calls[0][-1].words if isinstance(word, block.Nested)]
print(jit.target_machine().emit_assembly(codegen.optimized_module(product.form, "product")))
"""


@pytest.mark.parametrize(("precision", "instruction"), [("f32", "vfmadd"), ("bf16", "vdpbf16ps")])
def test_avx512_code_uses_whole_registers_and_masked_stores(precision, instruction):
    variables = {"NEURUN_TARGET": "cooperlake", "NEURUN_TILES": ""}
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)}
    assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLE, precision], env=environment, text=True)
    multiply_adds = [line for line in assembly.splitlines() if instruction in line]
    assert len(multiply_adds) >= 24
    assert all("zmm" in line and "rsp" not in line for line in multiply_adds)
    assert "{%k" in assembly
