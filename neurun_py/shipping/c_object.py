"""An executable as an ELF object. The system's linker does what the loader would, and `run` is a plain loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import binding

from neurun_py.executable.arrays import as_bytes
from neurun_py.executable.calling import ALIGNMENT, FUNCTION, PARAMETERS, ROW_WORDS, SLACK
from neurun_py.executable.records import Executable, Output
from neurun_py.shipping.c_header import Tensor
from neurun_py.simd import jit

_ESCAPES = np.frombuffer("".join(f"\\{byte:02X}" for byte in range(256)).encode(), "S3")


class _Data:
    """The constants of the object, as one array."""

    def __init__(self) -> None:
        self.content = bytearray(SLACK)

    def add(self, array: np.ndarray) -> int:
        """Its offset. Each array's neighbours serve as its slack."""
        start = len(self.content)
        self.content += as_bytes(array).tobytes() + bytes(-array.nbytes % ALIGNMENT)
        return start

    def address_of(self, array: np.ndarray) -> str:
        return _address("data", self.add(array))


def object_file(
    name: str,
    executable: Executable,
    slots: np.ndarray,
    inputs: Sequence[Tensor],
    outputs: Sequence[Output],
    constants: Mapping[str, np.ndarray],
) -> bytes:
    """`constants` are the values of those inputs that are compiled in."""
    data, code = _Data(), executable.code.get()
    words, draws = _words(executable, slots, data)
    sizes = [int(np.prod([slots[n] for n in y.shape])) * y.dtype.itemsize for y in outputs]
    before, after = [], []
    for number, x in enumerate(inputs):
        if x.name in executable.inputs and x.nbytes:
            source = data.address_of(constants[x.name]) if x.name in constants else f"%inputs{number}"
            before.append(_pointer("inputs", number) + _in_arena(f"x{number}", slots[executable.inputs[x.name].offset]))
            before.append(_copy(f"%x{number}", source, x.nbytes))
    for number, (y, nbytes) in enumerate(zip(outputs, sizes, strict=True)):
        if nbytes:
            source = f"%y{number}" if y.constant is None else data.address_of(y.constant)
            after.append(
                _pointer("outputs", number) + (_in_arena(f"y{number}", slots[y.offset]) if y.constant is None else "")
            )
            after.append(_copy(f"%outputs{number}", source, nbytes))
    first_state = ["null" if x.first_value is None else data.address_of(x.first_value) for x in inputs]
    steps = [number for number, step in enumerate(executable.steps, 1) for _ in range(step.calls)]
    text = f"""
target triple = "{jit.TRIPLE}"
@code = private constant {_bytes(code.content.tobytes())}, section ".text.{name}_kernels", align {ALIGNMENT}
@data = private constant {_bytes(bytes(data.content) + bytes(SLACK))}, align {ALIGNMENT}
@words = private constant {_list("i64", words)}, align {ALIGNMENT}
@steps = private constant {_list("i32", steps)}
@tickets = private global i64 0, align 8
@{name}_input_bytes = constant {_list("i64", [x.nbytes for x in inputs])}
@{name}_output_bytes = constant {_list("i64", sizes)}
@{name}_first_state = constant {_list("ptr", first_state)}
declare ptr @memcpy(ptr, ptr, i64)
{"declare i32 @getentropy(ptr, i64)" if draws else ""}

define i64 @{name}_workspace_bytes() nounwind {{
  ret i64 {slots[executable.arena_bytes] + ALIGNMENT}
}}

define i32 @{name}_run(ptr %workspace, ptr %inputs, ptr %outputs) nounwind {{
start:
  %address = ptrtoint ptr %workspace to i64
  %negated = sub i64 0, %address
  %skipped = and i64 %negated, {ALIGNMENT - 1}
  %arena = getelementptr i8, ptr %workspace, i64 %skipped
{_RENEW_TICKETS if draws else ""}{"".join(before)}
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %call]
  %is_done = icmp eq i64 %number, {len(steps)}
  br i1 %is_done, label %done, label %call
call:
  %function_at = getelementptr [{ROW_WORDS} x ptr], ptr @words, i64 %number, i64 {FUNCTION}
  %parameters_at = getelementptr [{ROW_WORDS} x ptr], ptr @words, i64 %number, i64 {PARAMETERS}
  %function = load ptr, ptr %function_at
  %parameters = load ptr, ptr %parameters_at
  %status = call i64 %function(ptr %parameters, ptr %arena, i64 0, i64 1, i64 0)
  %following = add i64 %number, 1
  %has_failed = icmp ne i64 %status, 0
  br i1 %has_failed, label %failed, label %next
failed:
  %step_at = getelementptr i32, ptr @steps, i64 %number
  %step = load i32, ptr %step_at
  ret i32 %step
done:
{"".join(after)}
  ret i32 0
}}
"""
    return bytes(jit.target_machine().emit_object(binding.parse_assembly(text)))


# Draws without a seed count on from a random start, which must not be negative.
_RENEW_TICKETS = """
  %entropy = alloca i64
  store i64 0, ptr %entropy
  call i32 @getentropy(ptr %entropy, i64 7)
  %ticket = load i64, ptr %entropy
  store atomic i64 %ticket, ptr @tickets monotonic, align 8
"""


def _words(executable: Executable, slots: np.ndarray, data: _Data) -> tuple[list[Any], bool]:
    """Each word as a constant, and whether one is the address of the tickets."""
    patches, kernels = executable.words, executable.code.get().kernels
    words: list[Any] = patches.template.tolist()
    starts = list(map(data.add, executable.arrays))
    tables = [data.address_of(table.fill(slots)) for table in executable.tables]
    for place, number in patches.slots.T.tolist():
        words[place] = slots.item(number)
    pointers = {place: _address("code", kernels[number]) for place, number in patches.kernels.T.tolist()}
    pointers |= {place: _address("words", words[place]) for place in patches.pointers[0].tolist()}
    pointers |= {place: tables[number] for place, number in patches.tables.T.tolist()}
    for place, number in patches.arrays.T.tolist():
        pointers[place] = "@tickets" if number < 0 else _address("data", starts[number] + words[place])
    for place, pointer in pointers.items():
        words[place] = f"ptrtoint (ptr {pointer} to i64)"
    return words, "@tickets" in pointers.values()


def _address(symbol: str, offset: int) -> str:
    return f"getelementptr (i8, ptr @{symbol}, i64 {offset})"


def _bytes(content: bytes) -> str:
    return f'[{len(content)} x i8] c"{_ESCAPES[np.frombuffer(content, np.uint8)].tobytes().decode()}"'


def _list(kind: str, items: Sequence[Any]) -> str:
    return f"[{len(items)} x {kind}] [{', '.join(f'{kind} {item}' for item in items)}]"


def _pointer(side: str, number: int) -> str:
    name = f"%{side}{number}"
    return f"  {name}_at = getelementptr ptr, ptr %{side}, i64 {number}\n  {name} = load ptr, ptr {name}_at\n"


def _in_arena(name: str, offset: Any) -> str:
    return f"  %{name} = getelementptr i8, ptr %arena, i64 {offset}\n"


def _copy(target: str, source: str, nbytes: int) -> str:
    return f"  call ptr @memcpy(ptr {target}, ptr {source}, i64 {nbytes})\n"
