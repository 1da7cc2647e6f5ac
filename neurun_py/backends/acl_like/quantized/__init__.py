"""Quantised kernels."""

from neurun_py.kernels.rule import Rule

RULES: tuple[Rule, ...] = ()
