"""Finds a model's tokenizer, and gives it in the form of a tokenizer.json."""

import json
import os
from pathlib import Path
from typing import Any

from edgepool.hub import beside
from edgepool.inputs.text_files import read_text
from edgepool.ops.errors import InputError
from edgepool.ops.stamps import fact
from edgepool.recipes.publisher import Settings
from edgepool.recipes.text_config import TextConfig

_NAMES = ("tokenizer.json", "vocab.txt")
_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_BERT_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
"""Keys of tokenizer_config.json, and the settings of BERT's normaliser that they override."""

_WORD_PIECE_CLASSES = ("Bert", "DistilBert", "MobileBert", "Electra", "MPNet", "ConvBert")


def tokenizer_file(model: str | None, given: str | None) -> Path | None:
    if given is None:
        return next(filter(None, (beside(model, name) for name in _NAMES)), None)
    within = [Path(given, name) for name in _NAMES]
    return next(filter(Path.is_file, within), within[0]) if Path(given).is_dir() else Path(given)


def read_tokenizer(path: Path, config: TextConfig) -> tuple[str, Any, Any]:
    """The JSON with no truncation or padding, and those two settings as the file has them.

    They are kept in the cache, since Python takes long to parse and write a large vocabulary.
    """

    def read(_: object) -> bytes:
        spec = _adjusted(path, config)
        settings = [spec.pop(key, None) for key in ("truncation", "padding")]
        return f"{json.dumps(settings)}\n{json.dumps(spec)}".encode()

    subject = ascii((Path(__file__).read_bytes(), config.tokenizer.values, config.sentences.values))
    can_keep = path.is_file() and os.access(path, os.R_OK)
    settings, spec = (fact(path, subject, read) if can_keep else read(None)).decode().split("\n")
    truncation, padding = json.loads(settings)
    return spec, truncation, padding


def _adjusted(path: Path, config: TextConfig) -> dict[str, Any]:
    """With the changes that `transformers` and sentence-transformers make when they load it."""
    spec: dict[str, Any]
    spec = _word_piece(path, config.tokenizer) if path.suffix == ".txt" else Settings(path).values
    normaliser = spec.get("normalizer")
    if isinstance(normaliser, dict) and normaliser.get("type") == "BertNormalizer":
        for key, setting in _BERT_SWITCHES.items():
            if (value := config.tokenizer.get(key, bool)) is not None:
                normaliser[setting] = value
    if config.sentences.get("do_lower_case", bool):
        steps = [{"type": "Lowercase"}, *filter(None, [normaliser])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return spec


def special_token(settings: Settings, name: str) -> str | None:
    """The text of a token such as `pad` in tokenizer_config.json."""
    key = f"{name}_token"
    return settings.get(key, str) or (settings.get(key, dict) or {}).get("content")


def _word_piece(path: Path, settings: Settings) -> dict[str, Any]:
    """BERT's tokenizer, around a vocabulary of one token a line."""
    lines = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {token: id for id, token in enumerate(lines)}
    tokens = {name: special_token(settings, name) or usual for name, usual in _BERT_TOKENS.items()}
    kind = settings.get("tokenizer_class", str) or "BertTokenizer"
    lacks = [tokens[name] for name in ("cls", "sep", "unk") if tokens[name] not in vocabulary]
    if lacks or kind.partition("Tokenizer")[0] not in _WORD_PIECE_CLASSES:
        cause = f"it has no {lacks[0]}" if lacks else f"it is for a {kind}"
        raise InputError(
            f"{path} is not a BERT vocabulary: {cause}. Give a tokenizer.json with --tokenizer."
        )
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags}
            for token in tokens.values()
            if token in vocabulary
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            # A cased vocabulary has capitals in more than its special tokens.
            "lowercase": not any(token[:1].isascii() and token[:1].isupper() for token in lines),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{name: [tokens[name], vocabulary[tokens[name]]] for name in ("cls", "sep")},
        },
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": tokens["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
