"""The optional passes, in the order in which they run."""

from neurun_py.passes.engine import Pass
from neurun_py.passes.permutation_elimination import permutation_elimination

BEFORE_LOWERING: tuple[Pass, ...] = ()

AFTER_LOWERING: tuple[Pass, ...] = (permutation_elimination,)

PASS_NAMES = tuple(dict.fromkeys(each.name for each in (*BEFORE_LOWERING, *AFTER_LOWERING)))
