"""Token ids, held against the library's own truncation."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from edgepool.ops import stamps
from edgepool.recipes import tokenizer_files
from edgepool.recipes.text_config import TextConfig
from edgepool.recipes.tokenizer import Tokenizer
from tests.support.text import TOKENIZER, WORDS, library_tokenizer, truncation, write_json

BERT = "[PAD]\n[UNK]\n[CLS]\n[SEP]\ncafe\nred\n##s\n中\n"
IDS = [("Identity", ["input_ids"], "y")]
PROCESSORS = [
    None,
    {"type": "BertProcessing", "cls": [",", 6], "sep": [";", 7]},
    {
        "type": "RobertaProcessing",
        "cls": [",", 6],
        "sep": [";", 7],
        "trim_offsets": True,
        "add_prefix_space": False,
    },
]


def text(words):
    return " ".join(WORDS[2 + n * n % 7 % 4] for n in range(words))


@pytest.mark.parametrize("direction", ["Left", "Right"])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(processor, direction):
    spec = TOKENIZER | {"post_processor": processor, "truncation": truncation(2, direction)}
    write_json("tokenizer.json", spec)
    tokenizer = Tokenizer(Path("tokenizer.json"), TextConfig.beside(None, None), "")
    texts = [text(words) for words in (0, 1, 2, 3, 4, 7, 8, 9, 12)]
    entries = [*texts, text(20_000), *itertools.product(texts, texts), (text(3), text(9_000))]
    whole = library_tokenizer(spec, 10**6).encode_batch(entries)
    for limit in (8, 9):
        expected = library_tokenizer(spec, limit, direction).encode_batch(entries)
        assert list(tokenizer.encode(entries, limit)) == [
            (cut.ids, cut.type_ids, len(full) > limit)
            for cut, full in zip(expected, whole, strict=True)
        ]


def test_words_after_a_long_gap_are_found(text_model, results):
    assert results(text_model(IDS), ["red" + " " * 200_000 + "blue"]).tolist() == [[2, 4]]


def test_the_longest_texts_take_little_memory():
    Path("vocab.txt").write_text(BERT)
    program = """
import pathlib, re
from edgepool.recipes.text_config import TextConfig
from edgepool.recipes.tokenizer import Tokenizer
tokenizer = Tokenizer(pathlib.Path("vocab.txt"), TextConfig.beside(None, None), "")
for character in "中", "s", " ":
    print(len(next(tokenizer.encode([character * 2**24], 512)).ids))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    *lengths, peak = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert lengths == [512, 3, 2]
    assert peak < 400 * 1024


def test_a_vocabulary_stands_in_for_a_tokenizer(text_model, results, refusal):
    path = text_model(IDS)
    Path("tokenizer.json").unlink()
    Path("vocab.txt").write_text(BERT, newline="\r\n")
    assert results(path, ["Café reds[SEP]中x"]).tolist() == [[2, 4, 5, 6, 3, 7, 1, 3]]
    write_json("tokenizer_config.json", {"do_lower_case": False})
    assert results(path, ["Red red"], tokenizer=".").tolist() == [[2, 1, 5, 3]]
    Path("a.txt").write_text("red")
    write_json("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    assert "BertJapaneseTokenizer" in refusal(path, "a.txt")
    Path("vocab.txt").write_text("red\n")
    assert "no [CLS]" in refusal(path, "a.txt")


def test_a_kept_tokenizer_follows_its_file_and_its_settings(monkeypatch):
    monkeypatch.setattr(stamps, "SETTLING_SECONDS", 0)

    def ids():
        tokenizer = Tokenizer(Path("vocab.txt"), TextConfig.beside(None, Path("vocab.txt")), "")
        return next(tokenizer.encode(["Red"], 8)).ids

    Path("vocab.txt").write_text(BERT)
    assert ids() == [2, 5, 3]
    with monkeypatch.context() as unparsed:
        unparsed.delattr(tokenizer_files, "_adjusted")
        assert ids() == [2, 5, 3]
    Path("vocab.txt").write_text(BERT.replace("cafe\n", ""))
    assert ids() == [2, 4, 3]
    write_json("tokenizer_config.json", {"do_lower_case": False})
    assert ids() == [2, 1, 3]
