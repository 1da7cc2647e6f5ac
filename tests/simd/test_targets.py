"""Code uses only the features of its target, and calls no library."""

import pytest

from neurun_py.executable.targets import X86
from neurun_py.runtime import processor
from support.commands import ROOT, python

SOFTMAX_ASSEMBLY = """
from llvmlite import binding
from numba.core.registry import cpu_target
cpu_target.target_context.refresh()
binding.get_host_cpu_name = lambda: "cortex-x3"
binding.get_host_cpu_features = lambda: binding.FeatureMap(neon=True, sve=True, sve2=True)
from neurun_py.compiler.program import build_program
from neurun_py.ir import ops
from neurun_py.simd import codegen, jit
from support.ir_graphs import Net

net = Net()
plan = build_program(net.done(net(ops.Softmax(axis=1), net.input(3, 10))), {"backends": ["cpu"]}).plan
for call in plan.arena.calls[0]:
    print(jit.target_machine().emit_assembly(codegen.optimized_module(call.form, "kernel")))
"""

ROUNDING = """
import numpy as np
from support.compare import assert_equal
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime

b = OnnxBuilder()
x = b.input(np.float32([-0.0, 0.5, -0.5, 1.5, 2.5, -2.7, 8388607.5, 3e9, -3e38, 1e-40]), "x")
outputs = b.Floor(x), b.Ceil(x), b.Round(x), b.Mod(x, 0.7, fmod=1)
assert_equal(b.load(*outputs, config={"backends": ["cpu"]}).run(b.feed), run_onnxruntime(b.model(*outputs), b.feed))
"""


def test_an_arm_that_reports_every_feature_counts_as_having_ours(monkeypatch):
    monkeypatch.setattr(processor, "IS_ARM", True)
    monkeypatch.setattr(processor, "_system_reports", lambda _: True)
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    assert processor.host.__wrapped__().features == {"dotprod", "i8mm", "bf16"}


def test_no_sve_whatever_llvm_makes_of_the_host(monkeypatch):
    monkeypatch.setenv("NEURUN_TARGET", "armv8.6-a")
    outcome = python("-c", SOFTMAX_ASSEMBLY, cwd=ROOT / "tests")
    assert ".4s" in outcome.out, outcome.err
    assert " z0." not in outcome.out.replace("\t", " ") and "ptrue" not in outcome.out


@pytest.mark.skipif(processor.host().architecture != X86, reason="it needs an x86 processor")
def test_rounding_without_its_instructions(monkeypatch):
    monkeypatch.setenv("NEURUN_TARGET", "x86-64")
    outcome = python("-c", ROUNDING, cwd=ROOT / "tests")
    assert outcome.status == 0, outcome.err
