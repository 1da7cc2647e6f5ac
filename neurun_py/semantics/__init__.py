"""What each operation means, in plain numpy.

The `reference` backend runs these definitions. Importers and passes fold constants with them, and the fast backends
fill their lookup tables from them, so they stand below all of those.
"""

import importlib
import pkgutil

from neurun_py.semantics.registry import evaluate, refusal

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["evaluate", "refusal"]
