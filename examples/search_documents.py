"""Finds the passages of a folder of .txt and .md files that best answer a question.

    python examples/search_documents.py docs/ "What happens when a board dies?"

The model comes from Hugging Face: pip install '.[hub,text]'
"""

import sys
from pathlib import Path

import edgepool

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

folder, question = Path(sys.argv[1]), sys.argv[2]
embed = edgepool.Pipeline(MODEL, embed="mean", chunk=128, overlap=16)
passages = embed(folder)
scores = passages["embedding"] @ embed([question])["embedding"][0]
for best in scores.argsort()[::-1][:3]:
    name, start, end = passages.ids[best], passages["start"][best], passages["end"][best]
    text = (folder / name).read_text("utf-8-sig")[start:end]
    print(f"{scores[best]:.2f} {name}: {' '.join(text.split())}")
