"""The large models of the benchmarks and tests, from pretrained weights on Hugging Face.

resnet18, resnet50 and mobilenet_v2 take `input` [batch, 3, 224, 224] with ImageNet preprocessing
and give `logits` [batch, 1000]. They have the operators of PyTorch's own export, without needing
PyTorch. minilm and minilm_int8 are the publisher's ONNX files.
"""

import os
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from platformdirs import user_cache_path
from safetensors.numpy import load_file


class Network:
    def __init__(self, repository: str) -> None:
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        output = f"{operator}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{output}_{i}" for i, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                self.constants.append(numpy_helper.from_array(np.asarray(x, np.float32), name))
        self.nodes.append(helper.make_node(operator, names, [output], name=output, **attributes))
        return output

    def conv(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        """A convolution with its batch normalisation folded in."""
        kernel = self.weights[f"{conv}.weight"]
        scale = self.weights[f"{norm}.weight"] / np.sqrt(self.weights[f"{norm}.running_var"] + 1e-5)
        bias = self.weights[f"{norm}.bias"] - self.weights[f"{norm}.running_mean"] * scale
        side = kernel.shape[2]
        return self.add(
            "Conv",
            x,
            kernel * scale[:, None, None, None],
            bias,
            kernel_shape=[side] * 2,
            strides=[stride] * 2,
            pads=[side // 2] * 4,
            group=len(kernel) if kernel.shape[1] == 1 else 1,
        )

    def relu6(self, x: str) -> str:
        return self.add("Clip", x, np.array(0), np.array(6))

    def blocks(self, prefix: str) -> list[str]:
        names = (f"{prefix}.{i}" for i in range(99))
        return [name for name in names if f"{name}.bn1.weight" in self.weights]

    def classifier(self, x: str, head: str) -> onnx.ModelProto:
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", x, self.weights[f"{head}.weight"], self.weights[f"{head}.bias"], transB=1)
        self.nodes[-1].output[0] = "logits"
        first = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 224, 224])
        last = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
        graph = helper.make_graph(self.nodes, "classifier", [first], [last], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet(repository: str) -> onnx.ModelProto:
    net = Network(repository)
    x = net.add("Relu", net.conv("input", "conv1", "bn1", 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        for index, block in enumerate(net.blocks(f"layer{layer}")):
            stride = 2 if layer > 1 and index == 0 else 1
            strides = [1, stride, 1] if f"{block}.conv3.weight" in net.weights else [stride, 1]
            y = x
            for n, step in enumerate(strides, 1):
                y = net.conv(y, f"{block}.conv{n}", f"{block}.bn{n}", step)
                y = net.add("Relu", y) if n < len(strides) else y
            if f"{block}.downsample.0.weight" in net.weights:
                x = net.conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = net.add("Relu", net.add("Add", y, x))
    return net.classifier(x, "fc")


def mobilenet_v2(repository: str) -> onnx.ModelProto:
    net = Network(repository)
    x = net.relu6(net.conv("input", "conv_stem", "bn1", 2))
    x = net.relu6(net.conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
    x = net.conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, stride in enumerate([2, 2, 2, 1, 2, 1], 1):
        for index, block in enumerate(net.blocks(f"blocks.{stage}")):
            y = net.relu6(net.conv(x, f"{block}.conv_pw", f"{block}.bn1"))
            y = net.relu6(net.conv(y, f"{block}.conv_dw", f"{block}.bn2", 1 if index else stride))
            y = net.conv(y, f"{block}.conv_pwl", f"{block}.bn3")
            x = net.add("Add", y, x) if index else y
    return net.classifier(net.relu6(net.conv(x, "conv_head", "bn2")), "classifier")


PUBLISHED = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
BUILT = {
    "resnet18": lambda: resnet("timm/resnet18.a1_in1k"),
    "resnet50": lambda: resnet("timm/resnet50.a1_in1k"),
    "mobilenet_v2": lambda: mobilenet_v2("timm/mobilenetv2_100.ra_in1k"),
}


def model_path(name: str) -> Path:
    path = user_cache_path("edgepool-benchmarks", ensure_exists=True) / f"{name}.onnx"
    if not path.exists():
        if name in PUBLISHED:
            content = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", PUBLISHED[name])).read_bytes()
        else:
            content = BUILT[name]().SerializeToString()
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(content)
        partial.replace(path)
    return path
