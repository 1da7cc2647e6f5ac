"""The OpenCL sources, and their structs and enums as the host needs them."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_SCALARS = {"int": np.dtype(np.int32), "uint": np.dtype(np.uint32), "float": np.dtype(np.float32)}


class Source:
    """Some files after `common.cl`. The text alone declares a struct or an enum, so the two sides cannot disagree."""

    def __init__(self, *files: str, **defines: int) -> None:
        self.name, self._files, self.defines = f"{files[-1]}.cl", ("common", *files), defines

    @functools.cached_property
    def text(self) -> str:
        folder = Path(__file__).parent
        return "".join(f'#line 1 "{name}.cl"\n{(folder / f"{name}.cl").read_text()}' for name in self._files)

    @property
    def text_by_pointer(self) -> str:
        """Each kernel's first argument is a buffer that holds its parameters."""
        pointer = r"\1global const \2 *given,\3 const \2 p = *given;"
        return re.sub(r"(KERNEL \w+\(\s*)const (\w+) p,([^{]*\{)", pointer, self.text)

    @functools.cached_property
    def _declarations(self) -> str:
        return re.sub(r"//.*", "", self.text)

    @functools.cached_property
    def enums(self) -> dict[str, int]:
        bodies = re.findall(r"enum \w+ \{(.*?)\}", self._declarations, re.DOTALL)
        return {name: number for body in bodies for number, name in enumerate(re.findall(r"\w+", body))}

    @functools.cached_property
    def structs(self) -> dict[str, np.dtype]:
        types: dict[str, np.dtype] = dict(_SCALARS)
        for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", self._declarations, re.DOTALL):
            types[name] = np.dtype(
                [
                    (field, types[kind], (int(count),) if count else ())
                    for kind, fields in re.findall(r"(\w+) (.*?);", body)
                    for field, count in re.findall(r"(\w+)(?:\[(\d+)\])?", fields)
                ]
            )
        return types

    @functools.cached_property
    def _signatures(self) -> dict[str, str]:
        return dict(re.findall(r"KERNEL (\w+)\(\s*const (\w+) p,", self._declarations))

    def parameter_type(self, kernel: str) -> np.dtype:
        return self.structs[self._signatures[kernel]]

    def parameters(self, kernel: str, fields: Mapping[str, Any]) -> bytes:
        """A kernel's first argument. A mapping fills an inner struct, a name stands for an enum, and the rest is 0."""
        struct = np.zeros((), self.parameter_type(kernel))
        with np.errstate(over="ignore"):  # a bound beyond float32 is as good as infinite
            self._fill(struct, fields)
        return struct.tobytes()

    def _fill(self, struct: np.ndarray, fields: Mapping[str, Any]) -> None:
        for name, value in fields.items():
            if isinstance(value, Mapping):
                self._fill(struct[name], value)
            elif isinstance(value, list | tuple):
                struct[name][: len(value)] = value
            else:
                struct[name] = self.enums[value] if isinstance(value, str) else value


def _for_both(name: str) -> dict[bool, Source]:
    """By whether the input is quantised."""
    return {False: Source("floats", name), True: Source("fixed_point", "bytes", name, QUANTIZED=1)}


PRODUCT, IMAGES = _for_both("product"), _for_both("images")
ELEMENTWISE = Source("floats", "elementwise")
MOVEMENT = Source("movement")
LINES = Source("lines")
MIXED = Source("fixed_point", "mixed")
