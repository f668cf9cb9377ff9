"""Turns a kernel's ELF object into an image that runs at any page, and loads such images.

LLVM could load the object itself, but only at a cost of 50 MB and 50 ms in every process.
"""

import ctypes
import functools
import mmap
import os
import platform
import struct
from typing import NamedTuple

import msgpack

_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQQQQIIQQ", "<IBBHQQ", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8
_ALLOCATED, _ARM = 2, 183

_X86_JUMP, _ARM_JUMP = bytes.fromhex("ff25020000009090"), bytes.fromhex("5000005800021fd6")
"""Each jumps to the address in the eight bytes after it."""

_RELATIVE_WORDS = (2, 4, 261)
"""R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32."""

_ARM_PAGE, _ARM_BRANCHES = 275, (282, 283)
_ARM_PAGE_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""The R_AARCH64_*_ABS_LO12_NC, each with the log of the unit that its instruction counts in."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def link(elf: bytes, entry: str) -> bytes:
    """The code and constants, where `entry` is, and the slots for the C library's functions."""
    (table,), (count, labels) = (
        struct.unpack_from("<Q", elf, 40),
        struct.unpack_from("<HH", elf, 60),
    )
    sections = [
        _Section(*_SECTION.unpack_from(elf, table + i * _SECTION.size)) for i in range(count)
    ]

    def content(section: _Section) -> bytes:
        return (
            bytes(section.size)
            if section.kind == _NO_BITS
            else elf[section.offset :][: section.size]
        )

    def text(strings: int, at: int) -> str:
        return content(sections[strings])[at:].partition(b"\0")[0].decode()

    def add(piece: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)) + piece)
        return len(image) - len(piece)

    image, jump = bytearray(), _ARM_JUMP if elf[18] == _ARM else _X86_JUMP
    starts = {
        index: add(content(section), section.alignment)
        for index, section in enumerate(sections)
        if section.flags & _ALLOCATED and text(labels, section.name) != ".eh_frame"
    }
    (symbols,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    places, named, slots = {}, {}, {}
    for index, (at, _, _, section, value, _) in enumerate(_SYMBOL.iter_unpack(content(symbols))):
        name = text(symbols.link, at)
        if section in starts:
            places[index] = named[name] = starts[section] + value
        elif name and not section:
            places[index] = add(jump + bytes(8), 16)
            slots[name] = places[index] + len(jump)
    for listed in sections:
        if listed.kind == _RELOCATIONS and listed.target in starts:
            for at, kind, symbol, addend in _RELOCATION.iter_unpack(content(listed)):
                _relocate(image, kind, starts[listed.target] + at, places[symbol] + addend)
    linked: bytes = msgpack.packb((image, named[entry], slots))
    return linked


def _relocate(image: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _RELATIVE_WORDS:
        word = (target - place) % 2**32
    elif kind in _ARM_BRANCHES:
        word |= (target - place) // 4 % 2**26
    elif kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= pages % 4 << 29 | pages // 4 % 2**19 << 5
    elif kind in _ARM_PAGE_OFFSETS:
        word |= target % 2**12 >> _ARM_PAGE_OFFSETS[kind] << 10
    else:
        raise NotImplementedError(f"ELF relocation {kind}")
    struct.pack_into("<I", image, place, word)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6", use_errno=True)  # It finds libc's functions too.


def load(linked: bytes) -> int:
    """The entry's address. The memory is never writable and executable at once."""
    image, entry, slots = msgpack.unpackb(linked)
    memory, library = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE), _c_library()
    memory.write(image)
    for name, slot in slots.items():
        struct.pack_into("<Q", memory, slot, ctypes.cast(library[name], ctypes.c_void_p).value)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    start, end = ctypes.c_void_p(address), ctypes.c_void_p(address + len(image))
    if platform.machine() == "aarch64":  # Its instruction cache does not follow writes.
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, end)
    if library.mprotect(start, ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(
            ctypes.get_errno(), f"Cannot load a kernel: {os.strerror(ctypes.get_errno())}"
        )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # A thread may run it as Python exits.
    return address + int(entry)
