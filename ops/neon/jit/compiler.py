"""The child process that compiles Numba kernels. A line of JSON in gives a line of hex out."""

import importlib
import json
import os
import sys
import typing
from collections.abc import Sequence
from typing import Any

from llvmlite import binding
from numba import types

from edgepool.ops.neon.jit.linking import link
from edgepool.ops.neon.jit.simd import jit, numba_type
from edgepool.ops.neon.jit.value import DISGUISE, ISA


def numba_module(name: str, variant: Sequence[Any], symbol: str) -> binding.ModuleRef:
    """The kernel as LLVM IR, in Numba's calling convention, with its arguments behind a pointer."""
    module, _, function = name.partition(".")
    source = getattr(importlib.import_module(f"edgepool.ops.neon.kernels.{module}"), function)
    kernel = source(*variant)
    record, _, scratch, _ = map(numba_type, typing.get_type_hints(kernel).values())
    body = jit(kernel)

    @jit
    def entry(arguments: Any, part: int, scratch: Any) -> None:
        body(arguments[0], part, scratch)

    signature = types.CPointer(record), types.int64, scratch
    entry.compile(signature)  # type: ignore[attr-defined]
    compiled = entry.overloads[signature]  # type: ignore[attr-defined]
    parsed = binding.parse_assembly(compiled.library.get_llvm_str().replace(f"@{DISGUISE}", "@"))
    for value in (*parsed.functions, *parsed.global_variables):
        if value.name == compiled.fndesc.mangled_name:
            value.name, value.linkage = symbol, "external"
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    return parsed


def build(name: str, variant: Sequence[Any], symbol: str, form: str) -> bytes:
    module = numba_module(name, variant, symbol)
    machine = binding.Target.from_triple(ISA.triple).create_target_machine(
        ISA.cpu, ISA.features, opt=3, reloc="pic", codemodel="small"
    )
    module.triple, module.data_layout = ISA.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    # The kernels are vectorised and unrolled by hand. More of either makes a tile spill.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    built: bytes = (
        machine.emit_assembly(module).encode()
        if form == "assembly"
        else link(machine.emit_object(module), symbol)
    )
    return built


def main() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(build(*json.loads(line)).hex(), file=answers, flush=True)


if __name__ == "__main__":
    main()
