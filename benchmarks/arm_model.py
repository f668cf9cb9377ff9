"""The tile's inner loop on Arm, and the share of peak that `llvm-mca` models for it.

This is a model of a core's pipelines with every load a cache hit. It is not a measurement.
"""

import argparse
import re
import subprocess

from edgepool.ops.neon.jit.library import Compiler
from edgepool.ops.neon.machine import INSTRUCTION_SETS

CORES = ("cortex-a53", "cortex-a72", "neoverse-n1")
ITERATIONS = 200


def inner_loops(assembly):
    """The instructions of each block that branches back to its own label."""
    blocks = re.split(r"^(\.LBB\w+):.*\n", assembly, flags=re.MULTILINE)
    for label, block in zip(blocks[1::2], blocks[2::2], strict=True):
        lines = [
            " ".join(line.split()) for line in block.splitlines() if re.match(r"\t[a-z]", line)
        ]
        branches = [i for i, line in enumerate(lines) if re.match(r"(b|b\.\w+|[ct]bn?z) ", line)]
        if branches and lines[branches[0]].endswith(label):
            yield lines[: branches[0] + 1]


def count(loop, mnemonic):
    return sum(line.startswith(mnemonic) for line in loop)


def tile_loops(compiler, vectors, method="floats", element="float32", mnemonic="fmla"):
    """The loops that multiply, the longest first."""
    variant = vectors, method, element, element
    assembly = compiler.build("microkernel.gemm", variant, "tile", "assembly").decode()
    loops = (loop for loop in inner_loops(assembly) if count(loop, mnemonic))
    return sorted(loops, key=lambda loop: -count(loop, mnemonic))


def cycles(program, core, lines):
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    )
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-19")
    program = parser.parse_args().llvm_mca
    isa = INSTRUCTION_SETS["neon"]
    compiler = Compiler(isa)
    print(f"| Tile | `fmla` of instructions | {' | '.join(CORES)} |\n" + "|---" * 5 + "|")
    for vectors, rows in enumerate(isa.tile_rows, 1):
        loop = tile_loops(compiler, vectors)[0]
        total = count(loop, "fmla")
        alone = [f"fmla v{i % 24}.4s, v30.4s, v31.s[0]" for i in range(total)]
        shares = [
            f"{cycles(program, core, alone) / cycles(program, core, loop[:-1]):.0%}"
            for core in CORES
        ]
        print(f"| {rows}x{4 * vectors} | {total} of {len(loop)} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
