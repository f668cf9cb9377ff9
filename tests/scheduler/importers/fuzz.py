"""Damages model files at random, and checks that each is then run or refused, and quickly.

python -m tests.scheduler.importers.fuzz [--seed N] [--cases N] [MODEL...]
"""

import argparse
import faulthandler
import random
import tempfile
import time
import traceback
from itertools import starmap
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import edgepool
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.scheduler.importers import load_model
from tests.scheduler.importers.onnx import test_runtime_files
from tests.scheduler.importers.tflite import test_operators, test_quantised
from tests.support.tflite_file import write

SLOW_SECONDS, PATIENCE_SECONDS = 3, 120
EXTREMES = (0, 1, -1, 2, 3, -2, 7, 255, 2**16, 2**31 - 1, -(2**31))
RUN_ELEMENTS, RUN_MULTIPLICATIONS = 2**20, 2**26


def seeds(folder):
    """ONNX's node tests with their small inputs as constants, and our own tests' models."""
    files = []
    for case in load_model_tests(kind="node"):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for port, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]:
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(value), port.name)
                )
        if len(model.graph.node) < 12 and model.ByteSize() < 2**14:
            files.append(model.SerializeToString())
    ours = test_runtime_files
    models = [ours.build(nodes, ours.IMAGES, ours.WEIGHTS, opset=8) for nodes in ours.RETIRED]
    files += [x.SerializeToString() for x in (*models, *starmap(ours.fused, ours.FUSED))]
    quantised = [parameter.values[0] for parameter in test_quantised.OPERATORS]
    operators = [*test_operators.OPERATORS, *quantised]
    return files, [write(folder / "seed", [op]).read_bytes() for op in operators]


def damaged_bytes(content, chance):
    data = bytearray(content)
    if chance.random() < 0.1:
        return bytes(data[: chance.randrange(len(data))])
    for _ in range(chance.choice((1, 1, 2, 4))):
        at = chance.randrange(len(data))
        if chance.random() < 0.5:
            data[at] = chance.choice((0, 1, 255, data[at] ^ 1, chance.randrange(256)))
        else:
            at -= at % 4
            data[at : at + 4] = chance.choice(EXTREMES).to_bytes(4, "little", signed=True)
    return bytes(data)


def damaged_fields(content, chance):
    """Still a valid protobuf, so that the damage reaches past the parser."""
    model = onnx.ModelProto.FromString(content)
    graph, extreme = model.graph, chance.choice((*EXTREMES, 2**62))
    node = chance.choice(graph.node)
    if chance.random() < 0.5:  # With a size left open, no shape is checked while loading.
        graph.input.append(onnx.helper.make_tensor_value_info("open", 1, [None]))
    match chance.randrange(6):
        case 0 | 1 if node.attribute:
            attribute = chance.choice(node.attribute)
            attribute.i, attribute.f = extreme, chance.choice((extreme, np.nan, np.inf))
            if attribute.ints:
                attribute.ints[chance.randrange(len(attribute.ints))] = extreme
                del attribute.ints[len(attribute.ints) - (chance.random() < 0.2) :]
        case 2 if graph.initializer:
            tensor = chance.choice(graph.initializer)
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.reshape(-1)[chance.randrange(values.size or 1) :][:1] = np.array(extreme).astype(
                values.dtype
            )
            values = chance.choice(
                (values, values, values[None], values.reshape(-1)[1:], values.astype("f"))
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 3 if node.input:
            node.input[chance.randrange(len(node.input))] = chance.choice(["", *node.input])
        case 4 if graph.input:
            chance.choice(graph.input).type.tensor_type.elem_type = chance.randrange(1, 14)
        case _ if graph.input and (dims := graph.input[0].type.tensor_type.shape.dim):
            chance.choice(dims).dim_value = extreme
            del dims[len(dims) - (chance.random() < 0.4) :]
    return model.SerializeToString()


def attempt(path, backends):
    """Loads the model and, if it is small, runs it. Says how far it came."""
    try:
        graph = load_model(path)
        found = survey_assuming(graph, {})
        ops = [op for surveyed in found.nodes for op in surveyed.ops]
        sizes = [np.prod(info.shape, dtype=float) for info in found.tensors.values()]
        if max(sizes + [op.output.size for op in ops], default=0) > RUN_ELEMENTS:
            return "loaded"
        if sum(op.multiplications for op in ops) > RUN_MULTIPLICATIONS:
            return "loaded"
        inputs = {port.name: np.ones(*found.tensors[port.name][::-1]) for port in graph.inputs}
        edgepool.Session(graph, backends, threads=1).run(inputs)
    except edgepool.Error:
        return "refused"
    return "ran"


def fuzz(seed, cases, models, backends):
    """Counts the outcomes. A case that raises anything else is kept and reported."""
    outcomes = {"ran": 0, "loaded": 0, "refused": 0, "crashed": 0}
    with tempfile.TemporaryDirectory() as folder:
        onnx_files, tflite_files = seeds(Path(folder))
        real = [Path(model).read_bytes() for model in models]
        ways = [(onnx_files, damaged_fields)] * 2 + [(tflite_files, damaged_bytes)] * 2
        ways += [(files, damaged_bytes) for files in (onnx_files, real) if files]
        for case in range(cases):
            chance = random.Random(f"{seed}/{case}")
            files, damage = chance.choice(ways)
            path = Path(folder, f"case-{seed}-{case}")
            path.write_bytes(damage(chance.choice(files), chance))
            start = time.process_time()
            faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
            try:
                outcomes[attempt(path, backends)] += 1
                path.unlink()
            except Exception:
                outcomes["crashed"] += 1
                kept = path.rename(Path(folder).parent / path.name)
                print(f"{kept}: {traceback.format_exc(-2)}", flush=True)
            finally:
                faulthandler.cancel_dump_traceback_later()
            if (seconds := time.process_time() - start) > SLOW_SECONDS:
                print(f"case {case} of seed {seed} took {seconds:.0f} s", flush=True)
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="real files to damage as well")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--backends", default="neon,reference")
    options = parser.parse_args()
    print(counts := fuzz(options.seed, options.cases, options.models, options.backends))
    raise SystemExit(counts["crashed"] > 0)
