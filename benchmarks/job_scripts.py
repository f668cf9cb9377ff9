"""The scripts that a user would write for a job: `python job_scripts.py NAME MODEL INPUT OUT`.

Each imports its own libraries, since the peers live in an environment of their own.
"""

import json
import sys
from pathlib import Path

import numpy as np


def sentence_transformers(model: str, texts: str, out: str) -> None:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model, device="cpu")
    lines = Path(texts).read_text().splitlines()
    np.savez(out, embedding=encoder.encode(lines, normalize_embeddings=True))


def pandas(model: str, table: str, out: str) -> None:
    import onnxruntime
    import pandas

    rows = pandas.read_csv(table).to_numpy(np.float32)
    np.savez(out, y=onnxruntime.InferenceSession(model).run(None, {"x": rows})[0])


def pandas_forest(model: str, table: str, out: str) -> None:
    import onnxruntime
    import pandas

    rows = pandas.read_csv(table).to_numpy(np.float32)
    label, probabilities = onnxruntime.InferenceSession(model).run(None, {"X": rows})
    np.savez(out, label=label, probabilities=probabilities)


def train_forest(table: str, out: str) -> None:
    """100 whole trees for three classes, from 10,000 rows. A ZipMap would only slow the peer."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x = np.loadtxt(table, np.float32, delimiter=",", skiprows=1)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(2 * x[:, 3])
    classes = np.digitize(signal + np.random.default_rng(0).normal(0, 0.2, len(x)), [-0.6, 0.6])
    forest = RandomForestClassifier(100, random_state=0, n_jobs=-1).fit(x, classes)
    Path(out).write_bytes(to_onnx(forest, x[:1], options={"zipmap": False}).SerializeToString())


def row_loop(model: str, rows: str, out: str) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    (given,), result = session.get_inputs(), session.get_outputs()[0]
    results = [session.run([result.name], {given.name: row[None]})[0] for row in np.load(rows)]
    np.savez(out, **{result.name: np.concatenate(results)})


def rerank_loop(model: str, table: str, out: str) -> None:
    """Pairs of a `query` and a `text`, sorted by length, 16 at a time."""
    import csv

    import onnxruntime
    from tokenizers import Tokenizer

    spec = json.loads(Path(model).with_name("tokenizer.json").read_text())
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    with Path(table).open(newline="") as file:
        pairs = tokenizer.encode_batch([(x["query"], x["text"]) for x in csv.DictReader(file)])
    order, scores = np.argsort([len(pair.ids) for pair in pairs]), []
    for start in range(0, len(order), 16):
        rows = [pairs[index] for index in order[start : start + 16]]
        mask = np.arange(len(rows[-1].ids)) < np.array([[len(row.ids)] for row in rows])
        ids, types = np.zeros((2, *mask.shape), np.int64)
        ids[mask] = np.concatenate([row.ids for row in rows])
        types[mask] = np.concatenate([row.type_ids for row in rows])
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types}
        scores += session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})[:1]
    np.savez(out, **{session.get_outputs()[0].name: np.concatenate(scores)[np.argsort(order)]})


def submit(model: str, inputs: str, out: str, options: str) -> None:
    import edgepool

    with edgepool.Pool.local(workers=2) as pool:
        np.savez(out, **pool.submit(model, inputs, **json.loads(options)).result())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
