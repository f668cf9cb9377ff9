"""Describes the classifiers of `benchmarks.models` to ncnn, fused as its own optimiser would."""

from collections import Counter
from pathlib import Path

import onnx

_PLAIN = {
    "Add": "BinaryOp 0=0",
    "Relu": "ReLU",
    "MaxPool": "Pooling 0=0 1=3 2=2 3=1 5=1",
    "GlobalAveragePool": "Pooling 0=1 4=1",
    "Flatten": "Flatten",
}
_FUSED = {"Relu": " 9=1", "Clip": " 9=3 -23310=2,0.0,6.0"}


def _layer(node: onnx.NodeProto, weights: onnx.TensorProto | None) -> str:
    if node.op_type in _PLAIN:
        return _PLAIN[node.op_type]
    outputs, inputs, *window = weights.dims
    if node.op_type == "Gemm":
        return f"InnerProduct 0={outputs} 1=1 2={outputs * inputs}"
    given = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    sizes = f"0={outputs} 1={window[0]} 3={given['strides'][0]} 4={given['pads'][0]} 5=1"
    sizes += f" 6={outputs * inputs * window[0] ** 2}"
    if given["group"] > 1:
        return f"ConvolutionDepthWise {sizes} 7={given['group']}"
    return f"Convolution {sizes}"


def write_param(model: Path, target: Path) -> Path:
    graph = onnx.load(model).graph
    constants = {x.name: x for x in graph.initializer}
    layers = [("Input 0=224 1=224 2=3", [], graph.input[0].name)]
    for node in graph.node:
        inputs = [name for name in node.input if name not in constants]
        last, sources, _ = layers[-1]
        if node.op_type in _FUSED and last.startswith("Convolution"):
            layers[-1] = last + _FUSED[node.op_type], sources, node.output[0]
        else:
            layers.append((_layer(node, constants.get([*node.input, ""][1])), inputs, *node.output))
    readers = Counter(name for _, inputs, _ in layers for name in inputs)
    lines, copies = [], {}
    for layer, inputs, output in layers:  # In ncnn a tensor has one reader, so a Split copies it.
        kind, _, options = layer.partition(" ")
        names = [copies[name].pop() for name in inputs]
        lines.append(f"{kind} {output} {len(names)} 1 {' '.join([*names, output])} {options}")
        copies[output] = [output]
        if (count := readers[output]) > 1:
            copies[output] = [f"{output}.{index}" for index in range(count)]
            lines.append(f"Split {output}.split 1 {count} {output} {' '.join(copies[output])}")
    tensors = len(layers) + sum(count for count in readers.values() if count > 1)
    target.write_text("\n".join(["7767517", f"{len(lines)} {tensors}", *lines, ""]))
    return target
