"""The readers that flatc generated, each module on its first use.

Their package imports all two hundred, and so does `Operator` by itself: a tenth of a warm start.
"""

import builtins
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

_PACKAGE = "circle_schema"


class _Readers:
    """It stands for `circle_schema.VERSION.circle`, and to those modules for each package above that too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._builtins = {**vars(builtins), "__import__": self._import}
        self.circle = vars(self)[folder.parent.name] = self

    def __getattr__(self, name: str) -> Any:
        spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", path := self._folder / f"{name}.py")
        if not (spec and spec.loader and path.is_file()):
            raise AttributeError(name)
        module = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = self._builtins
        spec.loader.exec_module(module)
        vars(self)[name] = sys.modules[spec.name] = module
        return module

    def _import(self, name: str, scope: Any = None, own: Any = None, names: Any = (), level: int = 0) -> Any:
        if not name.startswith(_PACKAGE):
            return __import__(name, scope, own, names, level)
        return getattr(self, name.rpartition(".")[2]) if names else self


def _readers() -> Any:
    spec = importlib.util.find_spec(_PACKAGE)
    source = Path(spec.origin) if spec and spec.origin else None
    newest = re.search(rb"\.(v\w+)\.circle", source.read_bytes()) if source and source.is_file() else None
    if not (source and newest):  # a frozen application has no such files
        return importlib.import_module(_PACKAGE).circle
    return _Readers(source.parent / newest[1].decode() / "circle")


circle = _readers()
