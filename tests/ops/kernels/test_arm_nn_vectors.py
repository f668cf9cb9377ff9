"""Worked cases from Arm NN and ONNX, through the public `Graph`."""

import json

import numpy as np

import edgepool


def array(tensor):
    if "fill" in tensor:
        return np.full(tensor["shape"], tensor["fill"], tensor["dtype"])
    return np.array(tensor["values"], tensor["dtype"]).reshape(tensor["shape"])


def add_layer(graph, kind, inputs, given):
    if kind == "Pooling2d":
        names = {"kernel_hw": "kernel", "stride_hw": "stride", "pad_tblr": "padding"}
        return graph.pooling2d(*inputs, **{names.get(k, k): v for k, v in given.items()})
    if kind == "FullyConnected":
        return graph.fully_connected(*inputs, transpose_weights=given["transpose_weights"])
    method = {
        "L2Normalization": graph.l2_normalization,
        "Normalization": graph.normalization,
        "ArgMinMax": graph.arg_min_max,
        "ElementwiseBinary": graph.elementwise_binary,
        "Activation": graph.activation,
    }[kind]
    return method(*inputs, **given)


def test_all_cases(data, backend):
    cases = json.loads((data / "corpus/data/armnn_vectors.json").read_text())["cases"]
    assert len(cases) == 39
    for case in cases:
        graph, inputs = edgepool.Graph(), {f"x{i}": array(x) for i, x in enumerate(case["inputs"])}
        names = [graph.input(name, x.shape, x.dtype) for name, x in inputs.items()]
        graph.output("y", add_layer(graph, case["op"], names, case["attributes"]))
        actual = edgepool.Session(graph, [backend]).run(inputs)["y"]
        np.testing.assert_allclose(
            actual,
            array(case["expected"]),
            case["rtol"],
            case["atol"],
            err_msg=case["id"],
            strict=True,
        )
