"""The same bits on every instruction set that this machine has, and with the tiles and dot products of others."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from neurun_py.executable.targets import TARGETS, can_run
from neurun_py.ir import ops
from neurun_py.runtime.processor import host
from neurun_py.simd import LANES, TARGET, Kernel, Pointer, integer, load, parameters, reinterpret, store, unrolled
from support.compare import FAST_BACKENDS
from support.quantized_graphs import QuantizedNet
from support.shared import TEST_SCALE

LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "alderlake", "x86-64-v4", "icelake-server")
PRESENT = [name for name in LEVELS if can_run(host(), TARGETS[name].needs)]


def check_sample(backends):
    """Every vector function of `simd.integer` that a product or an elementwise operation uses takes part."""
    for backend in backends:
        net, channels = QuantizedNet(3), 4 * LANES
        x = net.tensor(1, 12, 2 * LANES, channels, dtype=np.int8, scale=0.05)
        weights = net.weights((channels, 3, 2, channels), 0, centred=backend != "cpu")
        net.product(ops.Conv2D, x, weights, channels, padding=(1, 1, 1, 0))
        weights = net.weights((1, 3, 3, channels), 3, centred=backend == "cpu")
        net.product(ops.DepthwiseConv2D, x, weights, channels, rectified=True)
        net.arithmetic(ops.Add, x, net.apply(ops.Tanh(), x, scale=0.0213))
        net.apply(ops.Softmax(axis=1), net.tensor(5, 75, scale=0.05))
        net.check(backend)


def run_with(variables, code):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "NEURUN_TILES": "", "PYTHONPATH": paths, **variables}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def dot_product_used(variables, backends):
    """Check the sample in another process. A larger scale of tests tries both backends everywhere."""
    code = f"""
from test_instruction_sets import check_sample
from neurun_py.simd.integer import QUADS
check_sample({FAST_BACKENDS if TEST_SCALE > 1 else backends})
print(QUADS and QUADS.activation)
"""
    return run_with(variables, code).strip()


@pytest.mark.parametrize("level", PRESENT[:-1])
def test_lesser_instruction_sets(level):
    backends = FAST_BACKENDS if level == "x86-64" else ["cpu"]
    assert dot_product_used({"NEURUN_TARGET": level}, backends) == ("uint8" if level == "alderlake" else "None")


@pytest.mark.parametrize(
    ("tiles", "backends", "activation"), [("avx512", FAST_BACKENDS, "uint8"), ("neon", ["cpu"], "int8")]
)
def test_the_generic_forms_of_other_dot_products(tiles, backends, activation):
    if tiles == TARGET.tiles:
        pytest.skip("these tiles are this machine's own")
    assert dot_product_used({"NEURUN_TILES": tiles}, backends) == activation


@unrolled
def use_every_instruction(words):
    total, x, w = (load(words + number * LANES) for number in range(3))
    total = integer.dot(integer.PAIRS, integer.dot(integer.QUADS or integer.PAIRS, total, x, w), x, w)
    (narrowed,) = integer.narrow([integer.high_halves(*integer.wide_products(total, x, w)), total, x, w], 3)
    store(words, reinterpret(integer.look_up(reinterpret(words, np.uint8), narrowed), np.int32))


@parameters
class EveryInstruction(Kernel):
    words: Pointer

    def run(self, worker, workers):
        use_every_instruction(self.words)


ASSEMBLE = """
from test_instruction_sets import EveryInstruction
from neurun_py.simd import block, codegen, jit, scratch

form = block.flatten(EveryInstruction(words=scratch(256, "int32")), [])
print(jit.target_machine().emit_assembly(codegen.optimized_module(form, "kernel")))
"""


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("x86-64-v4", [("vpmaddwd", "zmm"), ("vpshufb", "zmm")]),
        ("znver4", [("vpdpbusd", "zmm"), ("vpdpwssd", "zmm"), ("vperm", "2b", "zmm")]),
        ("sapphirerapids", [("vpdpbusd", "zmm"), ("vperm", "2b", "zmm")]),
        ("alderlake", [("{vex}", "vpdpbusd", "ymm")]),  # LLVM splits a lone vpdpwssd there, for its latency
        ("armv8.2-a", [("sdot", ".16b"), ("tbl", ".16b"), ("sqxtn",), ("smull2",)]),
    ],
)
def test_other_machines_get_their_own_instructions(target, wanted):
    lines = run_with({"NEURUN_TARGET": target}, ASSEMBLE).splitlines()
    for words in wanted:
        assert any(all(word in line for word in words) for line in lines), words
