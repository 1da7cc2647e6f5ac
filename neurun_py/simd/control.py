"""Atomics and indirect calls: for subkernels, the executor's loop and the thread pool."""

from typing import Any

import numpy as np
from llvmlite import ir

from neurun_py.simd.kernel import unrolled
from neurun_py.simd.target import TARGET
from neurun_py.simd.values import INDEX, RAW_POINTER, WORD, Address, Pointer, Traced, as_value, builder, call_intrinsic

STEP = ir.FunctionType(WORD, [RAW_POINTER, RAW_POINTER, WORD, WORD, WORD])


@unrolled
def acquire(word: Pointer) -> Traced:
    return Traced(builder().load_atomic(word.to(WORD), "acquire", 8), INDEX)


@unrolled
def release(word: Pointer, value: Any) -> None:
    builder().store_atomic(as_value(value, INDEX).llvm, word.to(WORD), "release", 8)


@unrolled
def raise_to(word: Pointer, value: Any) -> Traced:
    """Atomically make the word at least `value`, and tell whether it was less."""
    return Traced(builder().atomic_rmw("max", word.to(WORD), as_value(value, INDEX).llvm, "acq_rel"), INDEX) < value


@unrolled
def replace_if(word: Pointer, old: Any, new: Any) -> Traced:
    """Atomically make the word `new` if it is `old`, and tell whether it was."""
    old, new = as_value(old, INDEX), as_value(new, INDEX)
    outcome = builder().cmpxchg(word.to(WORD), old.llvm, new.llvm, "acq_rel", "acquire")
    return Traced(builder().extract_value(outcome, 0), INDEX) == old


@unrolled
def count_down(word: Pointer) -> Traced:
    """Atomically subtract 1, and tell whether that made the word 0."""
    return Traced(builder().atomic_rmw("sub", word.to(WORD), WORD(1), "acq_rel"), INDEX) < 2


@unrolled
def pause() -> None:
    """Tell the processor that this is a spin loop."""
    if TARGET.is_arm:
        call_intrinsic("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
    else:
        call_intrinsic("llvm.x86.sse2.pause", ir.VoidType())


@unrolled
def words_at(address: Any) -> Pointer:
    return Address(builder().inttoptr(address.llvm, RAW_POINTER), np.dtype(np.int64))


@unrolled
def address_in(pointer: Pointer) -> Traced:
    return Traced(builder().ptrtoint(pointer.llvm, WORD), INDEX)


@unrolled
def call_step(function: Any, parameters: Any, arena: Any, worker: Any, workers: Any, thread: Any) -> Traced:
    """Call a compiled step, given the addresses of it, its parameters and the arena."""
    pointers = [words_at(address).llvm for address in (parameters, arena)]
    counts = [as_value(count, INDEX).llvm for count in (worker, workers, thread)]
    return Traced(builder().call(builder().inttoptr(function.llvm, STEP.as_pointer()), pointers + counts), INDEX)


@unrolled
def call(subkernel: Any, *arguments: Any) -> None:
    """Run a `Subkernel` that is a field of the calling kernel."""
    words, arena = subkernel
    values = [(item if isinstance(item, Address) else as_value(item, INDEX)).llvm for item in arguments]
    values = [(words + 1).llvm, arena.llvm, *values]
    signature = ir.FunctionType(WORD, [value.type for value in values])
    builder().call(builder().inttoptr(words[0].llvm, signature.as_pointer()), values)


@unrolled
def call_system(function: Any, *arguments: Any) -> Traced:
    """Call a function of the system's that gives a C int. Only under Linux's convention may it take arguments.

    Of ten arguments, four lie on the stack, which is the room that a callee on Windows expects there.
    """
    signature = ir.FunctionType(ir.IntType(32), [WORD] * 10)
    words = [as_value(argument, INDEX).llvm for argument in (*arguments, *[0] * (10 - len(arguments)))]
    result = builder().call(builder().inttoptr(function.llvm, signature.as_pointer()), words)
    return Traced(builder().sext(result, WORD), INDEX)
