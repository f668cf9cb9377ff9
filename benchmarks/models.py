"""The large models of the benchmarks and tests, from pretrained weights on Hugging Face.

resnet18, resnet50, mobilenet_v2 and vit take `input` [batch, 3, 224, 224] and give `logits` [batch,
1000]. They have the operators of PyTorch's own export, without needing PyTorch. minilm and
minilm_int8 are the publisher's ONNX files.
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
                self.constants.append(numpy_helper.from_array(x, name))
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
        return self.add("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def blocks(self, prefix: str) -> list[str]:
        names = (f"{prefix}.{i}" for i in range(99))
        return [name for name in names if f"{name}.bn1.weight" in self.weights]

    def linear(self, x: str, name: str) -> str:
        product = self.add("MatMul", x, self.weights[f"{name}.weight"].T)
        return self.add("Add", self.weights[f"{name}.bias"], product)

    def layer_norm(self, x: str, name: str) -> str:
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.add("LayerNormalization", x, scale, shift, epsilon=1e-12)

    def gelu(self, x: str) -> str:
        root, one, half = (np.array(value, np.float32) for value in (2**0.5, 1, 0.5))
        gate = self.add("Add", self.add("Erf", self.add("Div", x, root)), one)
        return self.add("Mul", self.add("Mul", x, gate), half)

    def attention(self, x: str, name: str) -> str:
        """Twelve heads of 64 features."""

        def heads(part: str, order: list[int]) -> str:
            split = self.add("Reshape", self.linear(x, f"{name}.{part}"), np.array([0, 0, 12, 64]))
            return self.add("Transpose", split, perm=order)

        scores = self.add("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        weights = self.add("Softmax", self.add("Div", scores, np.array(8, np.float32)))
        y = self.add("MatMul", weights, heads("value", [0, 2, 1, 3]))
        y = self.add("Transpose", y, perm=[0, 2, 1, 3])
        return self.add("Reshape", y, np.array([0, 0, -1]))

    def pooled(self, x: str) -> str:
        return self.add("Flatten", self.add("GlobalAveragePool", x))

    def classifier(self, x: str, head: str) -> onnx.ModelProto:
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
    return net.classifier(net.pooled(x), "fc")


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
    return net.classifier(net.pooled(net.relu6(net.conv(x, "conv_head", "bn2"))), "classifier")


def vit(repository: str) -> onnx.ModelProto:
    net = Network(repository)
    kernel, bias, first, places = (
        net.weights[f"vit.embeddings.{name}"]
        for name in (
            "patch_embeddings.projection.weight",
            "patch_embeddings.projection.bias",
            "cls_token",
            "position_embeddings",
        )
    )
    x = net.add("Conv", "input", kernel, bias, strides=[16, 16])
    x = net.add("Transpose", net.add("Reshape", x, np.array([0, 0, -1])), perm=[0, 2, 1])
    shape = net.add("Concat", net.add("Shape", x, end=1), np.array([1, 1]), axis=0)
    x = net.add("Add", net.add("Concat", net.add("Expand", first, shape), x, axis=1), places)
    for block in (f"vit.encoder.layer.{index}" for index in range(12)):
        y = net.layer_norm(x, f"{block}.layernorm_before")
        y = net.attention(y, f"{block}.attention.attention")
        x = net.add("Add", net.linear(y, f"{block}.attention.output.dense"), x)
        y = net.linear(net.layer_norm(x, f"{block}.layernorm_after"), f"{block}.intermediate.dense")
        x = net.add("Add", net.linear(net.gelu(y), f"{block}.output.dense"), x)
    x = net.add("Gather", net.layer_norm(x, "vit.layernorm"), np.array(0), axis=1)
    return net.classifier(x, "classifier")


PUBLISHED = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}
BUILT = {
    "resnet18": lambda: resnet("timm/resnet18.a1_in1k"),
    "resnet50": lambda: resnet("timm/resnet50.a1_in1k"),
    "mobilenet_v2": lambda: mobilenet_v2("timm/mobilenetv2_100.ra_in1k"),
    "vit": lambda: vit("google/vit-base-patch16-224"),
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
