"""Our errors, as instances also of the classes that a client of ONNX Runtime or LiteRT catches."""

import functools
import sys
from typing import Any

from neurun_py.compat.installation import finish_import
from neurun_py.compat.surface import ONNX_RUNTIME_ERRORS
from neurun_py.errors import InputError, NeurunError

_REAL_HOME = "onnxruntime.capi.onnxruntime_pybind11_state"

# For where ONNX Runtime is not installed.
_STAND_INS = {name: type(name, (Exception,), {"__module__": __name__}) for name in ONNX_RUNTIME_ERRORS}
globals().update(_STAND_INS)


class BadArgument(InputError, ValueError):
    pass


class BadCall(InputError, RuntimeError):
    pass


def also(error: NeurunError, *kinds: str | type[Exception]) -> NeurunError:
    """The error, in a class that also derives from these. A string names a class of ONNX Runtime."""
    return _rebuilt(type(error), kinds, error.args).with_traceback(error.__traceback__)


def reworded(error: NeurunError, addition: str) -> NeurunError:
    """The same error, with more to say."""
    separator = "\n" if "\n" in str(error) else "; "
    error.args = (f"{error}{separator}{addition}",)
    return error


def invalid_argument(message: str) -> NeurunError:
    return also(BadArgument(message), "InvalidArgument")


def _rebuilt(own: Any, kinds: tuple[Any, ...], arguments: tuple[Any, ...]) -> NeurunError:
    finish_import()  # a client may name the class only in its `except`
    real = sys.modules.get(_REAL_HOME)
    bases = [getattr(real, kind, _STAND_INS[kind]) if isinstance(kind, str) else kind for kind in kinds]
    return _derived(own, kinds, tuple(base for base in bases if not issubclass(own, base)))(*arguments)


@functools.cache
def _derived(own: type[NeurunError], kinds: tuple[Any, ...], bases: tuple[type, ...]) -> type[NeurunError]:
    # Pickle cannot find such a class by its name, and a worker process sends its errors that way.
    members = {"__module__": own.__module__, "__reduce__": lambda error: (_rebuilt, (own, kinds, error.args))}
    return type(own.__name__, (own, *bases), members) if bases else own
