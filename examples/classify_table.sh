#!/bin/sh
# Adds a scikit-learn classifier's likeliest class, and its probability, to each row of a table.
#
#     examples/classify_table.sh model.onnx people.csv out.csv
#
# Export the fitted pipeline with: onnx.save(skl2onnx.to_onnx(pipeline, frame[:1]), "model.onnx")
exec edgepool run "$1" "$2" -o "$3" --top-k 1 --keep all
