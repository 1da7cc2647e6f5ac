"""The machine that plans are made for. It follows from the target alone, so a plan is the same from run to run."""

from dataclasses import dataclass

from neurun_py.runtime import processor
from neurun_py.simd.target import TARGET, InstructionSet


@dataclass(frozen=True)
class Machine:
    """One core. The defaults are those of an AMD Zen 3, on which all budgets and costs were fitted."""

    instruction_set: InstructionSet  # the only part that enters the kernel cache's key
    l1_bytes: int = 32 << 10  # for data
    l2_bytes: int = 512 << 10
    # The rest is assumed: no system reports it, and a cost only has to rank choices.
    l3_bytes: int = 4 << 20  # what one core can count on, of a cache that it shares
    cycles_per_second: float = 2.75e9
    cache_bytes_per_second: float = 40e9  # read plus written, from L2 and L3
    memory_bytes_per_second: float = 20e9

    @property
    def macs_per_second(self) -> float:
        """Two vectors of float32 multiply-adds a cycle, or just over one where those are not fused."""
        fused = self.instruction_set.has("fma") or self.instruction_set.tiles == "neon"
        return (2 if fused else 1.02) * self.cycles_per_second * self.instruction_set.lanes


MACHINE = Machine(TARGET, processor.target().l1_bytes, processor.target().l2_bytes)
