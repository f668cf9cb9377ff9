"""Sorts sentences by topic on a private pool, with one `neon` worker and one `opencl` worker."""

import json
import tomllib
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

import edgepool

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BACKENDS = ["neon", "opencl"]


def load_tokenizer():
    spec = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0.


def tokenise(tokenizer, sentences):
    encodings = tokenizer.encode_batch(sentences)
    ids = np.zeros((len(sentences), max(map(len, encodings))), np.int64)
    mask = np.zeros_like(ids)
    for row, encoding in enumerate(encodings):
        ids[row, : len(encoding)], mask[row, : len(encoding)] = encoding.ids, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embedding_model():
    """MiniLM gives a vector for each token. Their mean over the real tokens is the sentence's."""
    graph = edgepool.Graph.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    is_real = graph.reshape(graph.cast("attention_mask", "float32"), [0, -1, 1])
    tokens = graph.elementwise_binary("last_hidden_state", is_real, "Mul")
    graph.output("embedding", graph.l2_normalization(graph.reduce(tokens, "Mean", axes=1)))
    return graph


def print_topics(topics, sentences, expected, outputs):
    table = Table("Topic", "Sorted here", "Rightly", "Closest sentence")
    for index, name in enumerate(topics):
        chosen = outputs["topic"] == index
        closest = sentences[outputs["similarity"][:, index].argmax()]
        table.add_row(name, str(chosen.sum()), str((expected[chosen] == index).sum()), closest)
    Console().print(table)
    right = (outputs["topic"] == expected).sum()
    print(f"{right} of {len(sentences)} sentences went to the topic that they were written for.")


def main():
    topics = tomllib.loads(Path(__file__).with_name("sentences.toml").read_text("utf-8"))
    by_topic = [topic["sentences"].splitlines() for topic in topics.values()]
    sentences = [sentence for lines in by_topic for sentence in lines]
    expected = np.repeat(np.arange(len(topics)), [len(lines) for lines in by_topic])
    tokenizer = load_tokenizer()
    graph = embedding_model()

    print("Starting a pool. The first time, each worker compiles its kernels.", flush=True)
    with edgepool.Pool.local(workers=BACKENDS) as pool:
        descriptions = tokenise(tokenizer, [topic["about"] for topic in topics.values()])
        centres = pool.submit(graph, descriptions).result()["embedding"]
        similarity = graph.fully_connected("embedding", centres, transpose_weights=True)
        graph.output("similarity", similarity)
        graph.output("topic", graph.arg_min_max(similarity, "Max"))
        rows = tokenise(tokenizer, sentences)
        for backend in BACKENDS:  # Or one worker would finish while the other still compiles.
            pool.submit(graph, rows, backends=backend, limit=2).result()
        # A task is the whole model on two rows, and goes to whichever worker is free.
        job = pool.submit(graph, rows, batch_size=2)
        print_topics(topics, sentences, expected, job.result())
        for name, work in job.status()["workers"].items():
            print(f"Worker {name} ran {work['tasks']} tasks on {', '.join(work['backends'])}.")


if __name__ == "__main__":
    main()
