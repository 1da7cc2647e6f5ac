"""The backends, and what a plug-in needs to be one."""

from neurun_py.backends.interface import Backend, Group, Memory
from neurun_py.kernels.rule import Options
from neurun_py.kernels.step import WeightStore

__all__ = ["Backend", "Group", "Memory", "Options", "WeightStore"]
