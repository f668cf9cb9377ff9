"""The epilogue of a GEMM or convolution: bias, residual, and activations or requantisation."""

import math
from collections.abc import Sequence
from dataclasses import replace

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT16
from edgepool.ops.immutable import immutable
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    OVERFLOW,
    Arguments,
    Defines,
    DevicePointer,
    Launch,
    dense_constant,
    input_of,
    output_of,
)


@immutable
class Epilogue:
    """The part of a launch that `epilogue.cl` reads."""

    arguments: Arguments
    defines: Defines
    generated: str = ""

    @classmethod
    def of(cls, op: p.Op) -> "Epilogue":
        primitive, bias = op.primitive, dense_constant(op.inputs[2])
        if isinstance(primitive, p.IntegerConvolution):
            return cls._quantised(primitive, op, bias)
        assert isinstance(primitive, p.FloatProduct)
        residual = input_of(op, 3) if len(op.inputs) > 3 else None
        plain = cls.activating(primitive.activations, output_of(op), bias, residual)
        if op.output.dtype != FLOAT16:
            return plain
        halves: Arguments = {"residual": residual or replace(bias, dtype=FLOAT16)}
        types: Defines = {"HALF": 1, **dict.fromkeys(("INPUT", "WEIGHT", "OUTPUT"), "half")}
        arguments = plain.arguments | halves | {"overflow": OVERFLOW}
        return cls(arguments, plain.defines | types, plain.generated)

    @classmethod
    def activating(
        cls,
        activations: Sequence[p.Function],
        output: DevicePointer,
        bias: DevicePointer,
        residual: DevicePointer | None = None,
    ) -> "Epilogue":
        arguments = _addends(output, bias, residual)
        functions, value = [], "x"
        for index, function in enumerate(_as_bounds(activations)):
            arguments |= {f"a{index}": float(function.a), f"b{index}": float(function.b)}
            functions.append(expressions.vector_function(f"f{index}", function.name))
            value = f"f{index}({value}, o.a{index}, o.b{index})"
        functions.append(f"#define ACTIVATED(x) {value}\n")
        types: Defines = dict.fromkeys(("INPUT", "WEIGHT", "NUMBER", "OUTPUT"), "float")
        return cls(arguments, types, "".join(functions))

    @classmethod
    def _quantised(
        cls, primitive: p.IntegerConvolution, op: p.Op, bias: DevicePointer
    ) -> "Epilogue":
        arguments: Arguments = {
            **_addends(output_of(op), bias, None),
            "scale": dense_constant(op.inputs[3]),
            "input_zero": int(primitive.input_zero),
            "output_zero": float(primitive.output_zero),
            "low": float(primitive.low),
            "high": float(primitive.high),
        }
        defines: Defines = {
            "QUANTISED": 1,
            "INPUT": expressions.stored_type(op.inputs[0].dtype),
            "WEIGHT": "short",
            "NUMBER": "int",
            "OUTPUT": expressions.stored_type(op.output.dtype),
        }
        return cls(arguments, defines)

    def around(self, launch: Launch) -> Launch:
        return replace(
            launch,
            files=("epilogue.cl", *launch.files),
            arguments={**launch.arguments, **self.arguments},
            defines={**launch.defines, **self.defines},
            generated=launch.generated + self.generated,
        )


def _addends(
    output: DevicePointer, bias: DevicePointer, residual: DevicePointer | None
) -> Arguments:
    has_residual = int(residual is not None)
    return {"y": output, "bias": bias, "residual": residual or bias, "has_residual": has_residual}


def _as_bounds(activations: Sequence[p.Function]) -> list[p.Function]:
    """Most products have no activation, ReLu or bounds. As bounds, all three share a program."""
    bounded = p.Function("BoundedReLu", math.inf, 0.0)
    functions = [bounded if function.name == "ReLu" else function for function in activations]
    return functions or [replace(bounded, b=-math.inf)]
