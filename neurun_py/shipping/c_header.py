"""The header that declares and documents an object for C."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neurun_py.executable.specs import Quantization, Shape
from neurun_py.executable.targets import Target

_C_TYPES = {"b1": "uint8_t (0 or 1)", "f2": "IEEE half", "f4": "float", "f8": "double", "c8": "pairs of float"}


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape
    quantization: Quantization | None = None
    first_value: np.ndarray | None = None  # of an input that is state
    is_fixed: bool = False  # an input whose value is compiled in
    counted: tuple[int, str] | None = None  # see `Output`

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def header(
    name: str, target: Target, inputs: Sequence[Tensor], outputs: Sequence[Tensor], failures: Mapping[int, str]
) -> str:
    prefix, features = name.upper(), ", ".join(sorted(target.needs.features))
    needs = f"The processor must have {features}; nothing checks that." if features else "Any such processor runs it."
    statuses = (
        "".join(f"\n *   {number}: {_inert(text)}" for number, text in failures.items()) or "\n *   (none can fail)"
    )
    states = sum(x.first_value is not None for x in inputs)
    return f"""\
/* Made by neurun-py for Linux on {target.needs.architecture}, with the target {target.name}.
 * Link with {name}.o, which needs only libc.
 * {needs}
 * Tensors are dense and row-major. With a scale, real = scale * (stored - zero point).
 */
#ifndef {prefix}_NEURUN_H
#define {prefix}_NEURUN_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {prefix}_INPUT_COUNT {len(inputs)}
{chr(10).join(_described(prefix, "INPUT", inputs, outputs))}

#define {prefix}_OUTPUT_COUNT {len(outputs)}
{chr(10).join(_described(prefix, "OUTPUT", outputs, outputs))}

/* The last so many inputs are the model's state, and the last so many outputs are that state after the run. */
#define {prefix}_STATE_COUNT {states}

/* The bytes of each input and output, in order. */
extern const size_t {name}_input_bytes[];
extern const size_t {name}_output_bytes[];

/* For each input that is state, its value before a first run; for any other, NULL. */
extern const void *const {name}_first_state[];

/* The memory that one run needs. Its content need not be set, and need not be kept between runs. */
size_t {name}_workspace_bytes(void);

/* Runs the model on the calling thread, and allocates nothing. Runs with workspaces of their own may go on at once.
 * No pointer need be aligned, and no byte beyond an input or an output is touched. All inputs are read before any
 * output is written, so one buffer may serve as a state's input and its output.
 * It returns 0, or the number of the step that failed; then no output is written.{statuses}
 */
int {name}_run(void *workspace, const void *const inputs[], void *const outputs[]);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _described(prefix: str, side: str, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Iterator[str]:
    for number, tensor in enumerate(tensors):
        dtype, scales = tensor.dtype, tensor.quantization
        kind = _C_TYPES.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.name}_t")
        notes = [f"{kind} {''.join(f'[{n}]' for n in tensor.shape) or '(one value)'}"]
        if tensor.is_fixed:
            notes.append("not read, since its value is compiled in")
        if tensor.counted:
            count = [y.name for y in outputs].index(tensor.counted[1])
            notes.append(f"output {count} tells how much of axis {tensor.counted[0]} counts")
        yield f'/* "{_inert(tensor.name)}": {"; ".join(notes)} */'
        yield f"#define {prefix}_{side}_{number}_BYTES {tensor.nbytes}"
        if scales and scales.axis is None:
            yield f"#define {prefix}_{side}_{number}_SCALE {float(np.float32(scales.scale))!r}f"
            yield f"#define {prefix}_{side}_{number}_ZERO_POINT ({scales.zero_point})"


def _inert(text: str) -> str:
    """Text from a model cannot end a comment, begin one, form a trigraph or join two lines."""
    return re.sub(r"[^\w .,:;=+()\[\]\"'/-]", "_", text, flags=re.ASCII)[:300]
