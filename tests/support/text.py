"""A vocabulary of a few words, each with a vector. Padding's is not zero, so it would show."""

import json
from pathlib import Path

import numpy as np

WORDS = ["[PAD]", "[UNK]", "red", "green", "blue", "café", ",", ";", '"']
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {
        "type": "WordLevel",
        "vocab": {word: id for id, word in enumerate(WORDS)},
        "unk_token": "[UNK]",
    },
}
MASKED_SUM = [
    ("Cast", ["attention_mask"], "weights", {"to": 1}),
    ("Einsum", ["tokens", "weights"], "y", {"equation": "ntv,nt->nv"}),
]
LAST_PLACE = [
    ("Cast", ["attention_mask"], "weights", {"to": 1}),
    ("Einsum", ["tokens", "weights"], "masked", {"equation": "ntv,nt->ntv"}),
    ("Gather", ["masked", "last"], "y", {"axis": 1}),
]


def tokens(text):
    return [WORDS.index(word) for word in text.split()]


def unit(vector):
    return vector / np.linalg.norm(vector)


def write_json(name, value):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(value))


def truncation(length, direction="Right"):
    return {"max_length": length, "direction": direction, "strategy": "LongestFirst", "stride": 0}


def padding(length, direction="Right", id=0):
    return {
        "strategy": {"Fixed": length},
        "direction": direction,
        "pad_to_multiple_of": None,
        "pad_id": id,
        "pad_type_id": 0,
        "pad_token": WORDS[id],
    }


def write_modules(pooling, *others):
    """Each of the `others` is a module's class, and the name of its folder too."""
    names = ["Transformer", "Pooling", *others]
    modules = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in names]
    write_json("modules.json", modules)
    write_json("Pooling/config.json", pooling)


def library_tokenizer(spec, limit, direction="Right"):
    """The library's tokenizer, with its own truncation."""
    from tokenizers import Tokenizer

    spec = spec | {"padding": None, "truncation": truncation(limit, direction)}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
