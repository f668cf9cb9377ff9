"""Each family's head gives the same objects, and an unknown head is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgepool
from edgepool.ops.errors import InputError
from tests.support.detectors import (
    CANDIDATES,
    CELLS,
    IN_PHOTO,
    NAMES,
    ULTRALYTICS,
    dense_rows,
    photo,
    write_detector,
)


def objects(path, image=None, backends="reference", **options):
    with edgepool.Pipeline(path, detect=True, backends=backends, **options) as detect:
        return detect([image or photo()])["objects"][0]


def assert_same(found, expected):
    assert [(x["index"], x["label"]) for x in found] == [(x["index"], x["label"]) for x in expected]
    for own, other in zip(found, expected, strict=True):
        assert own["score"] == pytest.approx(other["score"], abs=1e-4)
        assert own["box"] == pytest.approx(other["box"], abs=0.02)


def chosen(unit=1):
    rows = np.zeros((300, 6), np.float32)
    rows[:5] = CANDIDATES / [unit, unit, unit, unit, 1, 1]
    return rows


def undecoded():
    """The first five cells are in the top row of the grid whose stride is 8."""
    rows = dense_rows(CELLS, objectness=True)
    rows[:5, :2] = rows[:5, :2] / 8 - np.column_stack([range(5), [0] * 5])
    rows[:5, 2:4] = np.log(rows[:5, 2:4] / 8)
    return rows


HEADS = {
    "v8": ({"y": dense_rows(CELLS).T}, ULTRALYTICS),
    "v8 in shares": ({"y": dense_rows(CELLS, unit=64).T}, ULTRALYTICS),
    "v8 transposed": ({"y": dense_rows(CELLS)}, ULTRALYTICS),
    "v8 without metadata": ({"y": dense_rows(CELLS).T}, {}),
    "v8 with masks": (
        {
            "y": np.vstack([dense_rows(CELLS).T, np.ones((32, CELLS), np.float32)]),
            "masks": np.ones((32, 16, 16), np.float32),
        },
        ULTRALYTICS | {"task": "segment"},
    ),
    "v5": (
        {"y": dense_rows(3 * CELLS, True)},
        {"names": repr(list(NAMES.values())), "stride": "32"},
    ),
    "v5 in shares, without metadata": ({"y": dense_rows(3 * CELLS, True, 64)}, {}),
    "suppressed": ({"y": chosen()}, ULTRALYTICS | {"args": "{'nms': True}"}),
    "suppressed, in shares": ({"y": chosen(64)}, ULTRALYTICS | {"args": "{'nms': True}"}),
}


@pytest.fixture
def labels():
    Path("names.txt").write_text("ant\nbee\ncat\n")
    return "names.txt"


@pytest.mark.parametrize("head", HEADS)
def test_heads_of_ultralytics(model, labels, head):
    outputs, metadata = HEADS[head]
    found = objects(write_detector(model, outputs, metadata), labels=None if metadata else labels)
    assert_same(found, IN_PHOTO)


def test_an_end_to_end_head_is_suppressed_only_on_request(model):
    path = write_detector(model, {"y": chosen()}, ULTRALYTICS | {"end2end": "True"})
    assert [x["score"] for x in objects(path)] == [0.9, 0.8, 0.7, 0.5]
    assert_same(objects(path, iou=0.45), IN_PHOTO)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("picks_boxes", [False, True])
def test_rt_detr_before_and_since_it_picks_its_boxes(model, classes, picks_boxes):
    """With two classes, both give six columns."""
    rows = np.zeros((300, 6 if picks_boxes else 4 + classes), np.float32)
    rows[0, :6] = [0.25, 0.5, 0.25, 0.5, *([0.9, 1] if picks_boxes else [0, 0.9])]
    names = {"names": repr(list(NAMES.values())[:classes]), "head": "RTDETRDecoder"}
    path = write_detector(model, {"y": rows}, ULTRALYTICS | names, top_ks=1 + picks_boxes)
    assert_same(objects(path), [IN_PHOTO[0]])


@pytest.mark.parametrize("rows", [undecoded(), dense_rows(CELLS, True)], ids=["raw", "decoded"])
def test_a_head_like_yoloxs_is_not_guessed_at(model, labels, rows):
    path = write_detector(model, {"y": rows}, {})
    with pytest.raises(InputError, match="4 classes, or 3 after"):
        objects(path, preprocess="unit")
    with pytest.raises(InputError, match="how pixels are scaled"):
        objects(path, labels=labels)
    assert_same(objects(path, labels=labels, preprocess="unit", resize="letterbox"), IN_PHOTO)


@pytest.mark.parametrize("has_no_object", [True, False])
def test_detr_keeps_a_photos_proportions(model, has_no_object):
    rows = dense_rows(5, unit=64)
    chances = np.clip(rows[:, 4:], 1e-9, 1)
    if has_no_object:
        logits = np.log(np.column_stack([chances, 1 - chances.sum(axis=1)]))
    else:
        logits = np.log(chances / (1 - chances))
    mask = {"pixel_mask": ("int64", ["n", 64, 64])}
    outputs = {"logits": logits, "pred_boxes": rows[:, :4]}
    path = write_detector(model, outputs, {}, ("n", 3, "h", "w"), mask)
    size = {"shortest_edge": 32, "longest_edge": 100}
    processor = {"image_processor_type": "DetrImageProcessor", "size": size}
    Path("preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(InputError, match="--scores softmax"):
        objects(path)
    Path("config.json").write_text(json.dumps({"id2label": NAMES}))
    expected = [
        {"index": index, "label": NAMES[index], "score": score, "box": np.multiply(box, [2, 1] * 2)}
        for *box, score, index in CANDIDATES[:4].tolist()
    ]
    assert_same(objects(path), expected)


def test_options_choose_among_the_objects(model):
    path = write_detector(model, *HEADS["v8"])
    assert [x["score"] for x in objects(path, min_score=0.05, iou=0.9)] == [0.9, 0.8, 0.7, 0.5, 0.1]
    assert_same(objects(path, min_score=0.6), IN_PHOTO[:2])
    assert_same(objects(path, classes="Cat, ant"), IN_PHOTO[1:])
    assert_same(objects(path, classes=[1]), IN_PHOTO[:1])
    assert objects(path, Image.new("RGB", (64, 64))) == []


def test_a_classifiers_config_in_the_same_folder_is_not_followed(model):
    config = {"input_size": [3, 224, 224], "mean": [0.5] * 3, "std": [0.5] * 3}
    Path("config.json").write_text(json.dumps(config | {"label_names": ["x", "y", "z"]}))
    assert_same(objects(write_detector(model, *HEADS["v8"])), IN_PHOTO)


def test_boxes_are_in_the_upright_photo(model):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo().transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    assert_same(objects(write_detector(model, *HEADS["v8"]), "turned.png"), IN_PHOTO)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--detect", "--classes", "bea"], "nearest are ['bee'"),
        (["--detect", "--classes", "3"], "no class '3'"),
        (["--detect", "--iou", "45"], "from 0 to 1"),
        (["--detect", "--min-score", "nan"], "must be a number"),
        (["--detect", "--top-k", "1"], "use --then"),
        (["--classes", "bee"], "needs --detect"),
        (["--draw", "drawn"], "needs --detect or --masks"),
        (["--detect", "--draw", "."], "would mix with the input"),
        (["--detect", "--draw", "detector.onnx/a"], "Cannot write pictures"),
        (["--detect", "--then", "detector.onnx --limit 1"], "--limit does not apply"),
        (["--detect", "--then", "detector.onnx --top"], "No such option"),
        (["--detect", "--then", "'detector.onnx"], "No closing quotation"),
        (["--masks", "masks"], "[1, 7, 84]"),
    ],
)
def test_refusals(model, refusal, options, cause):
    photo().save("a.png")
    assert cause in refusal(write_detector(model, *HEADS["v8"]), "a.png", *options)


@pytest.mark.parametrize("metadata", [{}, ULTRALYTICS, ULTRALYTICS | {"task": "obb"}])
def test_an_unknown_head_is_refused_with_its_shapes(model, refusal, metadata):
    photo().save("a.png")
    path = write_detector(model, {"y": np.zeros((11, 13), np.float32)}, metadata)
    assert "'y' [1, 11, 13]" in refusal(path, "a.png", "--detect")


@pytest.mark.parametrize(
    ("name", "bird"),
    [
        ("jobs/models/yolo11n.onnx", 14),
        ("jobs/models/yolo11n_nms.onnx", 14),
        ("jobs/models/yolo11n_int8.tflite", 14),
        ("jobs/models/ssd_mobilenet_v1_uint8.tflite", 15),
        ("corpus/models/yolox_nano.onnx", 14),
    ],
)
def test_real_detectors_find_the_owl(data, name, bird):
    best, *_ = objects(data / name, data / "corpus/photos/owl.jpg", "neon")
    assert best["index"] == bird
    assert best["box"] == pytest.approx([159, 14, 331, 373], abs=25)
