"""The instruction sets: their vector widths, and the extensions that each has."""

import ctypes
import functools
import os
import platform
from dataclasses import replace

from edgepool.ops.errors import Unsupported
from edgepool.ops.immutable import immutable

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CAPABILITY_BITS = {"fp16": (_AT_HWCAP, 10), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
"""Where Linux reports each of Arm's extensions: ASIMDHP, ASIMDDP and I8MM."""


@immutable
class InstructionSet:
    name: str
    family: str
    """The name of the set that this one extends, or its own."""
    triple: str
    cpu: str
    base_features: str
    lanes: int
    extensions: tuple[str, ...] = ()

    @property
    def is_arm(self) -> bool:
        return self.family == "neon"

    @property
    def has_float16(self) -> bool:
        return "fp16" in self.extensions

    @property
    def features(self) -> str:
        """As LLVM names them."""
        halves = "fullfp16" if self.is_arm else "f16c"
        added = [f"+{name.replace('fp16', halves)}" for name in self.extensions]
        return ",".join([self.base_features, *added])


_ARM, _X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
# Scheduled for the in-order A53, which needs it. The larger cores reorder for themselves.
_NEON = InstructionSet("neon", "neon", _ARM, "cortex-a53", "+neon,-crypto,-aes,-sha2", 4)
_AVX2 = InstructionSet("avx2", "avx2", _X86, "x86-64-v3", "", 8)
_FOR_TESTS = replace(_AVX2, name="avx2-fp16", extensions=("fp16",))
"""It rounds each result to float16 as Arm does, which is slow, so it runs only if it is named."""
_AVX512 = InstructionSet("avx512", "avx512", _X86, "x86-64-v4", "-prefer-256-bit", 16)
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        _NEON,
        replace(_NEON, name="neon-fp16", extensions=("fp16",)),
        replace(_NEON, name="neon-dot", extensions=("fp16", "dotprod")),
        replace(_NEON, name="neon-i8mm", extensions=("fp16", "dotprod", "i8mm")),
        _AVX2,
        _FOR_TESTS,
        _AVX512,
        replace(_AVX512, name="avx512-vnni", extensions=("avx512vnni",)),
    )
}


@functools.cache
def supported() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, best last."""
    if platform.machine() == "aarch64":
        # Under emulation /proc/cpuinfo describes the host, and only this call tells the truth.
        read = ctypes.CDLL(None).getauxval
        found = {name for name, (word, bit) in _CAPABILITY_BITS.items() if read(word) >> bit & 1}
        arm = [isa for isa in INSTRUCTION_SETS.values() if isa.is_arm]
        return tuple(isa.name for isa in arm if found.issuperset(isa.extensions))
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
    if name not in names and not (name == _FOR_TESTS.name and "avx2" in names):
        raise Unsupported(
            f"This CPU cannot run EDGEPOOL_ISA={name}. Choose from {', '.join(names)}."
        )
    return INSTRUCTION_SETS[name]
