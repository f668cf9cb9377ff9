#!/bin/sh
# Gives each text in a table's column a vector of length 1, under the row's own key.
#
#     examples/embed_column.sh reviews.csv text review_id vectors.parquet
#
# The model and its tokenizer come from Hugging Face: pip install '.[hub,text]'
# This export lacks the file in which sentence-transformers limits the model to 256 tokens.
exec edgepool run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx "$1" -o "$4" \
    --column "$2" --id-column "$3" --embed mean --max-tokens 256 --workers 2
