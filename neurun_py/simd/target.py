"""The instruction set that kernels are compiled for, and the register tiles that suit it. It is fixed at import."""

import os
from dataclasses import dataclass

from neurun_py.errors import ConfigError
from neurun_py.executable.targets import ARM
from neurun_py.runtime import processor

# name: (float32 lanes in a register, registers)
REGISTER_FILES = {"avx512": (16, 32), "avx2": (8, 16), "sse": (4, 16), "neon": (4, 32)}


@dataclass(frozen=True)
class InstructionSet:
    """All that shapes a kernel's code beside its source."""

    is_arm: bool
    features: frozenset[str]  # LLVM's names: what the code may use
    tuning: str
    is_intel: bool
    tiles: str  # a key of REGISTER_FILES: what the code is shaped for
    lanes: int
    registers: int

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)


def _instruction_set() -> InstructionSet:
    """NEURUN_TILES borrows another machine's tiles, for tests."""
    target = processor.target()
    is_arm, features = target.needs.architecture == ARM, target.needs.features
    own = "neon" if is_arm else "avx512" if "avx512f" in features else "avx2" if "avx" in features else "sse"
    tiles = os.environ.get("NEURUN_TILES") or own
    if tiles not in REGISTER_FILES:
        raise ConfigError(f"NEURUN_TILES: {tiles!r} is none of {', '.join(REGISTER_FILES)}")
    is_intel = "avx2" in features and target.needs.vendor != "amd"
    return InstructionSet(is_arm, features, target.tuning, is_intel, tiles, *REGISTER_FILES[tiles])


TARGET = _instruction_set()
LANES = TARGET.lanes
REGISTERS = TARGET.registers
