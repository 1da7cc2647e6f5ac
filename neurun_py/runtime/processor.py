"""What this processor, and its system, can run."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator

from neurun_py.errors import ConfigError, UnsupportedError, printable
from neurun_py.executable.targets import ARM, TARGETS, X86, Processor, Target, best_for
from neurun_py.executable.tuples import Record
from neurun_py.runtime.code import IS_ARM, MACHINE, LoadedCode, c_library, callable_at, sysctl

# Each takes four 32-bit words for eax, ebx, ecx and edx, and puts those registers back after its instruction.
_LOAD, _STORE = "53 8b07 8b4f08", "8907 895f04 894f08 89570c 5b c3"
_CPUID, _XGETBV = f"{_LOAD} 0fa2 {_STORE}", f"{_LOAD} 0f01d0 {_STORE}"
_EAX, _EBX, _ECX = range(3)
_BASIC, _EXTENDED, _FURTHER = (1, 0), (7, 0), (7, 1)  # leaves of cpuid
_X86_BITS = {
    "ssse3": (_BASIC, _ECX, 9),
    "fma": (_BASIC, _ECX, 12),
    "sse4.1": (_BASIC, _ECX, 19),
    "avx": (_BASIC, _ECX, 28),
    "f16c": (_BASIC, _ECX, 29),
    "avx2": (_EXTENDED, _EBX, 5),
    "bmi2": (_EXTENDED, _EBX, 8),
    "avx512f": (_EXTENDED, _EBX, 16),
    "avx512dq": (_EXTENDED, _EBX, 17),
    "avx512bw": (_EXTENDED, _EBX, 30),
    "avx512vl": (_EXTENDED, _EBX, 31),
    "avx512vbmi": (_EXTENDED, _ECX, 1),
    "avx512vnni": (_EXTENDED, _ECX, 11),
    "avxvnni": (_FURTHER, _EAX, 4),
    "avx512bf16": (_FURTHER, _EAX, 5),
}
_HAS_XGETBV = 1 << 27
# The registers that the system must save for a thread, by the feature that all which use them come with.
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}


class _ArmFeature(Record):
    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: bytes  # a name for sysctl
    windows: int  # a number for IsProcessorFeaturePresent


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "dotprod": _ArmFeature((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _ArmFeature((_AT_HWCAP2, 13), b"hw.optional.arm.FEAT_I8MM", 66),
    "bf16": _ArmFeature((_AT_HWCAP2, 14), b"hw.optional.arm.FEAT_BF16", 68),
}


@functools.cache
def host() -> Processor:
    """This processor, less the features that numba's variables leave out."""
    if sys.maxsize < 1 << 32 or not (IS_ARM or MACHINE in ("x86_64", "amd64")):
        raise UnsupportedError(f"kernels run on 64-bit x86 and Arm, and this Python is for {MACHINE}")
    if IS_ARM:
        features = frozenset(name for name, feature in _ARM_FEATURES.items() if _system_reports(feature))
        found = Processor(ARM, features, "apple" if sys.platform == "darwin" else "")
    else:
        found = _x86_host()
    listed = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
    if listed is None:
        return found
    allowed = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if allowed >= {"avx2", "fma"}:
        allowed |= TARGETS["x86-64-v3"].needs.features
    return found._replace(features=found.features & allowed)


@functools.cache
def target() -> Target:
    """What this process compiles for: the host's target, unless NEURUN_TARGET names another."""
    name = os.environ.get("NEURUN_TARGET") or native().name
    if name not in TARGETS:
        raise ConfigError(f"NEURUN_TARGET: {printable(name)!r} is none of {', '.join(TARGETS)}")
    return TARGETS[name]


def native() -> Target:
    own = [(each, each.needs) for each in TARGETS.values() if each.needs.vendor in ("", host().vendor)]
    best = best_for(host(), own)
    assert best  # each architecture has a target that needs nothing
    return best


def _x86_host() -> Processor:
    cpuid, xgetbv = (LoadedCode(bytes.fromhex(code)) for code in (_CPUID, _XGETBV))

    def ask(instruction: LoadedCode, eax: int, ecx: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
        callable_at(instruction.address, ctypes.addressof(registers))()
        return list(registers)

    last_leaf, vendor, *_ = ask(cpuid, 0, 0)
    leaves = {_BASIC: ask(cpuid, *_BASIC)}
    if last_leaf >= _EXTENDED[0]:
        leaves[_EXTENDED] = ask(cpuid, *_EXTENDED)
        if leaves[_EXTENDED][_EAX]:
            leaves[_FURTHER] = ask(cpuid, *_FURTHER)
    saved = ask(xgetbv, 0, 0)[_EAX] if leaves[_BASIC][_ECX] & _HAS_XGETBV else 0
    features = set(_reported(leaves))
    features -= {name for name, registers in _SAVED_REGISTERS.items() if saved & registers != registers}
    if "bmi2" not in features:  # code for AVX2 uses its shifts
        features.discard("avx2")
    return Processor(X86, frozenset(features), "amd" if vendor.to_bytes(4, "little") == b"Auth" else "")


def _reported(leaves: dict[tuple[int, int], list[int]]) -> Iterator[str]:
    for name, (leaf, register, bit) in _X86_BITS.items():
        if leaf in leaves and leaves[leaf][register] >> bit & 1:
            yield name


def _system_reports(feature: _ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.windows))
    if sys.platform == "darwin":
        return bool(sysctl(feature.macos))
    entry, bit = feature.linux
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", c_library()))
    return bool(read(entry) >> bit & 1)
