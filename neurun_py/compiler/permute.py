"""The step of a PermuteNode."""

import numpy as np

from neurun_py.backends.registry import BackendSet, blamed_on
from neurun_py.contract import CompiledStep, Memory, Options, PythonStep, Step, WeightStore
from neurun_py.ir import HOST, Layout, Node, Operand, ops
from neurun_py.ir.layout import identity
from neurun_py.kernels.rule import Context
from neurun_py.kernels.transpose import transpose_step


def permute_step(node: Node, backends: BackendSet, options: Options, weights: WeightStore) -> Step:
    assert isinstance(node.op, ops.Permute)
    (source,), target = node.inputs, node.output
    permutation = node.op.type.permutation(source.type.rank)
    if source.memory == target.memory == HOST:
        if not source.type.size:
            return CompiledStep()
        return transpose_step(source, target, permutation, Context(options, Layout.NHWC, weights))

    def memory(operand: Operand, backend: str) -> Memory | None:
        return None if operand.memory == HOST else backends[backend].memory

    leaves, enters = memory(source, node.op.source), memory(target, node.op.target)

    def transposer(device: Memory | None, backend: str) -> PythonStep | None:
        if not device or permutation == identity(len(permutation)):
            return None
        with blamed_on(backend, f"failed to compile {node}"):
            return device.transposer(source.type, permutation)

    before = transposer(leaves, node.op.source)
    if before and source.memory == target.memory:
        return before
    after = None if before else transposer(enters, node.op.target)

    def carry(*inputs: object) -> list[object]:
        array = value = inputs[0] if inputs else source.data
        if leaves and before:
            (turned,) = before(value)
            try:
                array = leaves.copy_out(turned)
            finally:
                if turned is not value:
                    leaves.release(turned)
        elif leaves:
            array = leaves.copy_out(value)
        if not (before or after):
            array = np.asarray(array).transpose(permutation)
        if not enters:
            return [array]
        result = copied = enters.copy_in(np.asarray(array, order="C"))
        if after:
            result = None
            try:
                (result,) = after(copied)
            finally:
                if result is not copied:
                    enters.release(copied)
        return [result]

    return carry
