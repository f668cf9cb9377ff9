"""Embeds a column of a DataFrame, and finds the two rows that are most alike.

The model comes from Hugging Face: pip install '.[hub,text]' pandas
"""

import numpy as np
import pandas as pd

import edgepool

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

tickets = pd.DataFrame(
    {
        "ticket": ["T1", "T2", "T3", "T4"],
        "text": ["My card has not come.", "How do I close my account?", None, "Where is my card?"],
    }
)
embed = edgepool.Pipeline(MODEL, embed="mean", column="text", id_column="ticket")
results = embed(tickets, partial=True)
print("Failed:", results.failures)

likeness = np.triu(results["embedding"] @ results["embedding"].T, 1)
first, second = np.unravel_index(likeness.argmax(), likeness.shape)
print("Most alike:", results.ids[first], results.ids[second])
