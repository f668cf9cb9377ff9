#!/bin/sh
# Finds the objects in a folder of photos, and saves the photos with their boxes drawn on.
#
#     examples/detect_objects.sh yolo11n.onnx photos/ boxes.jsonl check/
exec edgepool run "$1" "$2" --detect -o "$3" --draw "$4"
