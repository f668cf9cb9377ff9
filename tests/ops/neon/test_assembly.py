"""What LLVM makes of the tiles for each instruction set. Any machine can compile for all."""

import re

import msgpack
import pytest

from edgepool.ops.neon.catalogue import all_kernels
from edgepool.ops.neon.jit.library import Compiler
from edgepool.ops.neon.machine import INSTRUCTION_SETS
from edgepool.ops.neon.microkernels import MICROKERNELS

TILES = list(enumerate(MICROKERNELS["floats"].tiles["neon"], 1))
FLAGS = "feclearexcept", "fetestexcept"


def inner_loops(assembly):
    """The instructions of each block that branches back to its own label."""
    blocks = re.split(r"^(\.LBB\w+):.*\n", assembly, flags=re.MULTILINE)
    for label, block in zip(blocks[1::2], blocks[2::2], strict=True):
        lines = [
            " ".join(line.split()) for line in block.splitlines() if re.match(r"\t[a-z]", line)
        ]
        branches = [
            i for i, line in enumerate(lines) if re.match(r"(b|b\.\w+|[ct]bn?z|j\w+) ", line)
        ]
        if branches and lines[branches[0]].endswith(label):
            yield lines[: branches[0] + 1]


def count(loop, mnemonic):
    return sum(line.startswith(mnemonic) for line in loop)


def tile_loops(compiler, vectors, method="floats", element="float32", mnemonic="fmla"):
    """The loops that multiply, the longest first."""
    variant = vectors, method, element, element.replace("int16", "int32")
    source = "microkernel.gemm" if "float" in element else "integer_microkernel.gemm"
    assembly = compiler.build(source, variant, "tile", "assembly").decode()
    loops = (loop for loop in inner_loops(assembly) if count(loop, mnemonic))
    return sorted(loops, key=lambda loop: -count(loop, mnemonic))


def loaded_bytes(loop):
    """Any more than the operands would be a reload of something spilled."""
    targets = " ".join(line.partition("[")[0] for line in loop if line.startswith("ld"))
    return sum(
        {"q": 16, "d": 8, "s": 4, "x": 8}[kind] for kind in re.findall(r"\b([qdsx])\d", targets)
    )


@pytest.fixture(scope="module")
def compilers():
    """The compiler for an instruction set. Each takes seconds to start, so tests share it."""
    made = {name: Compiler(isa) for name, isa in INSTRUCTION_SETS.items()}
    yield made
    for compiler in made.values():
        compiler.close()


@pytest.mark.parametrize(("vectors", "rows"), TILES)
@pytest.mark.parametrize(
    ("isa", "method", "element", "mnemonic", "unroll"),
    [
        ("neon", "floats", "float32", "fmla", 4),
        ("neon-dot", "halves", "float16", "fmla", 8),
        ("neon-dot", "sdot", "int8", "sdot", 4),
        ("neon", "smlal", "uint8", "smlal", 8),
    ],
)
def test_the_inner_loops_multiply_by_element_and_never_spill(
    compilers, vectors, rows, isa, method, element, mnemonic, unroll
):
    loops = tile_loops(compilers[isa], vectors, method, element, mnemonic)
    products = [line for line in loops[0] if line.startswith(mnemonic)]
    assert len(products) == rows * vectors * unroll
    assert all(re.search(r"\[\d\]$", line) for line in products)
    operand_bytes = 8 * rows + 64 * vectors if method == "smlal" else 16 * (rows + unroll * vectors)
    assert loaded_bytes(loops[0]) == operand_bytes
    for loop in loops:
        assert not [line for line in loop if "[sp" in line or line.startswith("st")]


@pytest.mark.parametrize(
    ("isa", "method", "mnemonic", "each_word"),
    [
        ("neon", "smull", "sadalp", 1),
        ("neon-dot", "sdot_a55", "sdot", 1),
        ("neon-i8mm", "smmla", "smmla", 0.5),
        ("avx2", "vpmaddubsw", "vpmaddubsw", 1),
        ("avx2", "vpmaddubsw_7_bits", "vpmaddubsw", 1),
        ("avx2", "vpmaddwd", "vpmaddwd", 2),
        ("avx2", "shorts", "vpmaddwd", 1),
        ("avx512", "shorts", "vpmaddwd", 1),
        ("avx512", "vpmaddubsw", "vpmaddubsw", 1),
        ("avx512-vnni", "shorts", "vpdpwssd", 1),
        ("avx512-vnni", "vpdpbusd", "vpdpbusd", 1),
    ],
)
def test_the_widest_integer_tiles_never_spill(compilers, isa, method, mnemonic, each_word):
    heights = MICROKERNELS[method].tile_rows(INSTRUCTION_SETS[isa])
    element = MICROKERNELS[method].elements[0]
    loops = tile_loops(compilers[isa], len(heights), method, element, mnemonic)
    assert count(loops[0], mnemonic) / (heights[-1] * len(heights) * each_word) in (1, 2, 4)
    assert not [line for line in loops[0] if re.search(r"\[sp|mm\d+, .*\(%rsp", line)]


def test_a_tail_is_one_masked_instruction_where_the_cpu_has_it(compilers):
    variant = "Not", "uint8", "uint8"
    assembly = compilers["avx512"].build("elementwise.formula", variant, "k", "assembly")
    assert re.search(r"vmovdqu8\s+%[xyz]mm\d+, \S+ \{%k\d\}", assembly.decode())


@pytest.mark.slow
def test_one_kernel_of_each_kind_links_for_arm(compilers):
    """The linker knows only the relocations that LLVM has been seen to emit."""
    for name, variant in dict(all_kernels(INSTRUCTION_SETS["neon-dot"])).items():
        image, entry, calls = msgpack.unpackb(compilers["neon-dot"].build(name, variant, "k"))
        assert entry < len(image)
        assert set(calls) <= {"memcpy", "memmove", "memset", "sched_yield", *FLAGS}
