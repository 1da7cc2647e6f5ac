"""From LLVM's module to code that runs at any address, on any system, and refers to nothing outside itself."""

import functools
import io
import struct

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection
from llvmlite import binding

from neurun_py.executable.calling import ALIGNMENT
from neurun_py.simd.target import TARGET

TRIPLE = f"{'aarch64' if TARGET.is_arm else 'x86_64'}-unknown-linux-gnu"
# For each function. Without the C library's names, LLVM turns no loop into a call. Windows has no red zone, and wants
# the pages of a large frame touched in turn.
ATTRIBUTES = (f'"tune-cpu"="{TARGET.tuning}"', '"no-builtins"', '"probe-stack"="inline-asm"', "noredzone", "nounwind")

# Kinds of relocation, by their numbers in ELF.
_DISTANCES = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_{ADD,LDST8..LDST128}_ABS_LO12_NC take the low 12 bits of an address, less those that it is aligned to.
_ALIGNED_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
_ADRP_BIT = 1 << 31


@functools.cache
def target_machine() -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    features = [f"+{name}" for name in sorted(TARGET.features)]
    if TARGET.is_arm:
        features += ["+neon", "+reserve-x18"]  # macOS and Windows keep that register for themselves
    elif TARGET.has("avx2"):
        features += ["+bmi2", "+prfchw", "-prefer-256-bit"]
    cpu = "generic" if TARGET.is_arm else "x86-64"
    target = binding.Target.from_triple(TRIPLE)
    return target.create_target_machine(cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")


def flat_code(module: binding.ModuleRef) -> bytes:
    """The module's code and constants, with its one external function at the start."""
    file = ELFFile(io.BytesIO(target_machine().emit_object(module)))
    code, starts = bytearray(), {}
    sections = list(file.iter_sections())
    for number, section in sorted(enumerate(sections), key=lambda item: item[1].name != ".text"):
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section.name != ".eh_frame":
            assert section["sh_addralign"] <= ALIGNMENT and not section["sh_flags"] & SH_FLAGS.SHF_WRITE
            code += bytes(-len(code) % max(section["sh_addralign"], 1))
            starts[number] = len(code)
            code += section.data()
    symbols = [symbol for each in sections if isinstance(each, SymbolTableSection) for symbol in each.iter_symbols()]
    assert all(symbol["st_value"] == 0 for symbol in symbols if symbol["st_info"]["bind"] == "STB_GLOBAL")
    for section in sections:
        if isinstance(section, RelocationSection) and section["sh_info"] in starts:
            for entry in section.iter_relocations():
                symbol = symbols[entry["r_info_sym"]]
                if symbol["st_shndx"] not in starts:
                    raise TypeError(f"a kernel may not call {symbol.name}: its code must stand alone")
                address = starts[symbol["st_shndx"]] + symbol["st_value"] + entry["r_addend"]
                place = starts[section["sh_info"]] + entry["r_offset"]
                _resolve(code, entry["r_info_type"], place, address)
    return bytes(code)


def _resolve(code: bytearray, kind: int, place: int, address: int) -> None:
    """Both `place` and `address` count from the start of the code."""
    (word,) = struct.unpack_from("<I", code, place)
    if kind in _DISTANCES:
        word = (address - place) % (1 << 32)
    elif kind == _PAGE:
        # `adrp` finds a page, but the code need not start on one. `adr` reaches the same place from anywhere.
        distance = address // 4096 * 4096 - place
        assert abs(distance) < 1 << 20
        word = word & ~_ADRP_BIT | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
    elif kind in _ALIGNED_BITS:
        word |= address % 4096 >> _ALIGNED_BITS[kind] << 10
    else:
        raise TypeError(f"a kernel's code has a relocation of the kind {kind}")
    struct.pack_into("<I", code, place, word)
