"""Links x86-64 ELF object files into one flat, position-independent image.

Generated code has no writable data, and no object refers to another. So linking only has to lay the
sections out and resolve PC-relative references. A call to the C library goes through a stub, which
jumps to the address that the loader writes into the slot behind it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.runtime.library import pack_image
from tflrun.errors import BackendError

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_STB_GLOBAL = 1
_R_X86_64_PC32, _R_X86_64_PLT32 = 2, 4
_R_X86_64_GOTPCREL = (9, 41, 42)  # with its two relaxable forms

_STUB = bytes.fromhex("ff2502000000 cccc")  # jmp *2(%rip), and padding up to the slot
_SECTION_ALIGNMENT = 64  # at least, so that code lies alike in cache lines wherever it lands


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link_image(objects: Sequence[bytes]) -> bytes:
    """Link object files into the stored form that `Library` loads."""
    image = _Image()
    for each in objects:
        image.add_object(each)
    return pack_image(bytes(image.content), image.exports, image.imports)


class _Image:
    def __init__(self) -> None:
        self.content = bytearray()
        self.exports: dict[str, int] = {}
        self.imports: dict[str, int] = {}

    def add_object(self, elf: bytes) -> None:
        table, count = struct.unpack_from("<40xQ12xH", elf)
        headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
        sections = [_Section(*header) for header in headers]
        contents = [
            bytes(s.size) if s.kind == _SHT_NOBITS else elf[s.offset : s.offset + s.size]
            for s in sections
        ]
        starts = {
            number: self._append(contents[number], max(section.alignment, _SECTION_ALIGNMENT))
            for number, section in enumerate(sections)
            if section.flags & (_SHF_ALLOC | _SHF_WRITE) == _SHF_ALLOC
        }

        symtab = next(n for n, section in enumerate(sections) if section.kind == _SHT_SYMTAB)
        names = contents[sections[symtab].link]
        symbols: list[tuple[str, int | None]] = []  # an undefined symbol has no address
        for name_at, info, section, value in struct.iter_unpack("<IBxHQ8x", contents[symtab]):
            name = names[name_at : names.index(0, name_at)].decode()
            symbols.append((name, starts[section] + value if section in starts else None))
            if section in starts and info >> 4 == _STB_GLOBAL:
                self.exports[name] = starts[section] + value

        for section, content in zip(sections, contents, strict=True):
            if section.kind == _SHT_RELA and section.info in starts:
                for at, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                    place = starts[section.info] + at
                    distance = self._resolve(kind, *symbols[symbol]) + addend - place
                    struct.pack_into("<i", self.content, place, distance)

    def _resolve(self, kind: int, name: str, address: int | None) -> int:
        """Return the offset that a relocation refers to."""
        if address is not None and kind in (_R_X86_64_PC32, _R_X86_64_PLT32):
            return address
        if address is None and kind == _R_X86_64_PLT32:
            return self._slot(name) - len(_STUB)
        if address is None and kind in _R_X86_64_GOTPCREL:
            return self._slot(name)
        raise BackendError(f"cannot link a relocation of type {kind} against {name!r}")

    def _slot(self, name: str) -> int:
        if name not in self.imports:
            self.imports[name] = self._append(_STUB + bytes(8), 16) + len(_STUB)
        return self.imports[name]

    def _append(self, content: bytes, alignment: int) -> int:
        self.content += bytes(-len(self.content) % alignment) + content
        return len(self.content) - len(content)
