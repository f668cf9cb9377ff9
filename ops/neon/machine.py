"""The instruction sets: their vector widths, and the tile shapes of the GEMM microkernel."""

import ctypes
import functools
import os
import platform
from dataclasses import dataclass, replace

from edgepool.ops.errors import Unsupported

_AT_HWCAP, _HWCAP_DOT_PRODUCT = 16, 1 << 20


@dataclass(frozen=True)
class InstructionSet:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int
    tile_rows: tuple[int, ...]
    """The rows of the register tile that is 1, 2, ... vectors wide."""
    dot_product: bool = False
    """Whether one instruction multiplies and sums four bytes in each lane."""

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")


_ARM, _X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
# Scheduled for the in-order A53, which needs it. The larger cores reorder for themselves.
_NEON = InstructionSet("neon", _ARM, "cortex-a53", "+neon,-crypto,-aes,-sha2", 4, (8, 8, 6))
_AVX2 = InstructionSet("avx2", _X86, "x86-64-v3", "", 8, (8, 6))
_AVX512 = InstructionSet("avx512", _X86, "x86-64-v4", "-prefer-256-bit", 16, (8, 8, 8, 6))
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        _NEON,
        replace(_NEON, name="neon-dot", features=f"{_NEON.features},+dotprod", dot_product=True),
        _AVX2,
        _AVX512,
        replace(
            _AVX512, name="avx512-vnni", features="-prefer-256-bit,+avx512vnni", dot_product=True
        ),
    )
}

TABLE_PADDING = max(max(isa.tile_rows) for isa in INSTRUCTION_SETS.values())
"""The entries that kernels write past an indirection buffer, so that it ends on a whole tile."""


@functools.cache
def supported() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, best last."""
    if platform.machine() == "aarch64":
        # Under emulation /proc/cpuinfo describes the host, and only this call tells the truth.
        dot_product = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_DOT_PRODUCT
        return ("neon", "neon-dot") if dot_product else ("neon",)
    if platform.machine() != "x86_64":
        return ()
    with open("/proc/cpuinfo") as lines:
        flags = set(next(line for line in lines if line.startswith("flags")).split())
    avx2 = ("avx2", "fma", "f16c", "bmi2")
    avx512 = (*avx2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
    needs = {"avx2": avx2, "avx512": avx512, "avx512-vnni": (*avx512, "avx512_vnni")}
    return tuple(name for name, needed in needs.items() if flags.issuperset(needed))


@functools.cache
def instruction_set() -> InstructionSet:
    """The best instruction set that this CPU runs, or the one that EDGEPOOL_ISA names."""
    names = supported()
    if not names:
        raise Unsupported(
            "The neon backend needs 64-bit Arm Linux, or x86 Linux with AVX2. "
            "Use the opencl or reference backend here."
        )
    name = os.environ.get("EDGEPOOL_ISA") or names[-1]
    if name not in names:
        raise Unsupported(
            f"This CPU cannot run EDGEPOOL_ISA={name}. Choose from {', '.join(names)}."
        )
    return INSTRUCTION_SETS[name]
