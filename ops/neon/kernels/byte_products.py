"""The instructions that multiply bytes. Each adds some products to every lane of int32 sums."""

from llvmlite import ir
from numba import types

from edgepool.ops.neon.jit.value import ISA, LANES, Value, VectorType, call_llvm, emit
from edgepool.ops.neon.kernels.quantised import recast

_NEON = "llvm.aarch64.neon."


def pinned(x: Value, in_place: bool = True) -> Value:
    """The same value, with its origin hidden from LLVM. No code moves past one `in_place`."""
    # Numba also compiles this for its own machine, and x86 calls a vector register `v`.
    signature, register = ir.FunctionType(x.code.type, [x.code.type]), "wv" if x.lanes else "r"
    return Value(
        emit().asm(signature, "", f"={register},0", [x.code], side_effect=in_place), x.kind
    )


def kept_whole(row: Value) -> Value:
    """Stops LLVM from copying the first half of 16 bytes, in case only that is to be stored."""
    return pinned(row, in_place=False) if ISA.is_arm and row.lanes == 16 else row


def sdot(total: Value, left: Value, right: Value) -> Value:
    """Four products of signed bytes."""
    left, right = recast(left, types.int8), recast(right, types.int8)
    return call_llvm(f"{_NEON}sdot", total.kind, [total, right, left], total.kind, left.kind)


def smmla(total: Value, left: Value, right: Value) -> Value:
    """A 2 by 8 matrix of either type of byte, by the transpose of a signed one."""
    name = "smmla" if left.element.signed else "usmmla"
    return call_llvm(_NEON + name, total.kind, [total, left, right], total.kind, left.kind)


def smull(left: Value, right: Value) -> Value:
    """The products of two half vectors, in a type twice as wide."""
    kind = VectorType(types.Integer.from_bitwidth(2 * right.element.bitwidth), right.lanes)
    return call_llvm(f"{_NEON}smull", kind, [right, left], kind)


def smlal(total: Value, left: Value, right: Value) -> Value:
    """One product of int16."""
    return total + smull(left, right)


def sadalp(total: Value, products: Value) -> Value:
    """Two neighbouring int16."""
    return total + call_llvm(f"{_NEON}saddlp", total.kind, [products], total.kind, products.kind)


def vpdpbusd(total: Value, left: Value, right: Value) -> Value:
    """Four products of unsigned by signed bytes."""
    operands = [total, recast(left, types.int32), recast(right, types.int32)]
    return call_llvm("llvm.x86.avx512.vpdpbusd.512", total.kind, operands)


def vpmaddwd(total: Value, left: Value, right: Value) -> Value:
    """Two products of int16."""
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return total + call_llvm(name, total.kind, [recast(left, types.int16), right])


def vpmaddubsw(left: Value, right: Value) -> Value:
    """The sums of two products of unsigned by signed bytes, as int16. They saturate."""
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return call_llvm(name, VectorType(types.int16, 2 * LANES), [recast(left, types.uint8), right])
