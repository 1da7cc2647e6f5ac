"""The instruction set that kernels are compiled for, and the register tiles that suit it."""

import ctypes
import os
import sys
from dataclasses import dataclass

from llvmlite import binding

from neurun_py.errors import ConfigError

# name: (float32 lanes in a register, registers)
REGISTER_FILES = {"avx512": (16, 32), "avx2": (8, 16), "sse": (4, 16), "neon": (4, 32)}


@dataclass(frozen=True)
class _ArmFeature:
    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: bytes  # a name for sysctl
    windows: int  # a number for IsProcessorFeaturePresent


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "dotprod": _ArmFeature((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "bf16": _ArmFeature((_AT_HWCAP2, 14), b"hw.optional.arm.FEAT_BF16", 68),
}


@dataclass(frozen=True)
class InstructionSet:
    triple: str
    cpu: str
    feature_string: str
    features: frozenset[str]  # LLVM's names: what the code may use
    tiles: str  # a key of REGISTER_FILES: what the code is shaped for
    lanes: int
    registers: int

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)

    @property
    def is_intel(self) -> bool:
        """Told by an extension that only AMD has, since a virtual machine may hide the model."""
        return self.has("avx2") and not self.has("sse4a") and not self.cpu.startswith("znver")


def _detect() -> InstructionSet:
    """The host, unless numba's own variables ask for less. NEURUN_TILES borrows another machine's tiles, for tests."""
    triple = binding.get_process_triple()
    cpu, feature_string = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    is_arm = triple.startswith(("aarch64", "arm64"))
    if feature_string is None:
        feature_string = "" if cpu == "generic" else _host_features(is_arm)
    features = frozenset(feature[1:] for feature in feature_string.split(",") if feature.startswith("+"))
    if is_arm:
        native = "neon"
    else:
        native = "avx512" if "avx512f" in features else "avx2" if features & {"avx", "avx2"} else "sse"
    tiles = os.environ.get("NEURUN_TILES") or native
    if tiles not in REGISTER_FILES:
        raise ConfigError(f"NEURUN_TILES: {tiles!r} is none of {', '.join(REGISTER_FILES)}")
    return InstructionSet(
        triple, cpu or binding.get_host_cpu_name(), feature_string, features, tiles, *REGISTER_FILES[tiles]
    )


def _host_features(is_arm: bool) -> str:
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:
        features = binding.FeatureMap()
    if is_arm:
        # LLVM reports none of these, so the operating system is asked.
        features.update({name: True for name, feature in _ARM_FEATURES.items() if _system_reports(feature)})
    return str(features.flatten())


def _system_reports(feature: _ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.windows))
    libc = ctypes.CDLL(None)
    if hasattr(libc, "getauxval"):
        libc.getauxval.restype = ctypes.c_ulong
        entry, bit = feature.linux
        return bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    if hasattr(libc, "sysctlbyname"):
        libc.sysctlbyname(feature.macos, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(value.value)


TARGET = _detect()
LANES = TARGET.lanes
REGISTERS = TARGET.registers
