#!/bin/sh
# Names the five likeliest classes of every photo in a folder, for an ImageNet classifier.
#
#     examples/classify_folder.sh mobilenet_v2.onnx labels.txt photos/ classes.csv
#
# labels.txt has one name a line, as many as the model has classes. Leave out --preprocess if the
# publisher's preprocessor_config.json or config.json lies beside the model.
exec edgepool run "$1" "$3" -o "$4" \
    --preprocess imagenet --scores softmax --top-k 5 --labels "$2" --workers 2
