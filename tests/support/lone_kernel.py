"""Calls a kernel outside any plan."""

import numpy as np

from neurun_py.executable.arrays import address_of
from neurun_py.runtime.code import LoadedCode
from neurun_py.runtime.routines import routine
from neurun_py.simd import cache
from neurun_py.simd.block import flatten


def callable_of(kernel):
    """Its fields are numbers and aligned arrays."""
    words = []
    (code,) = cache.machine_code([flatten(kernel, words)])
    call = routine(LoadedCode(code), 0, [address_of(x) if isinstance(x, np.ndarray) else x for x in words[1:]])
    call.kernel = kernel
    return call
