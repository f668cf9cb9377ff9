"""Behind a slow link the client shrinks photos, and the results are the same."""

import io

import numpy as np
import pytest
from PIL import Image

import edgepool
from edgepool.ops.rows import upright
from edgepool.outputs.sink import FileSink
from edgepool.scheduler.client.shrinking import pays
from tests.support.detectors import CELLS, dense_rows, write_colour_classifier, write_detector
from tests.support.photos import grainy, swapped_profile


@pytest.mark.parametrize(
    ("file_bytes", "mbit", "boards", "shrinks"),
    [
        (4e6, 20, 1, True),
        (4e6, 1000, 1, False),
        (4e6, 100, 8, True),
        (4e6, 10_000, 64, False),
        (2e5, 2, 8, False),
    ],
)
def test_the_client_shrinks_photos_only_if_the_link_is_the_limit(file_bytes, mbit, boards, shrinks):
    assert pays(file_bytes, 224 * 224 * 3, mbit * 1e6 / 8, 4, 0.2 / boards) == shrinks


@pytest.fixture
def album(tmp_path):
    """Large photos, of which one lies on its side, one has a colour profile and two are broken."""
    (folder := tmp_path / "album").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    for seed, extra in enumerate([{}, {"exif": turned}, {"icc_profile": swapped_profile()}]):
        grainy(900, 600, seed).save(folder / f"{seed}.jpg", quality=92, **extra)
    grainy(900, 600).save(whole := io.BytesIO(), "PNG")
    (folder / "cut.png").write_bytes(whole.getvalue()[:100_000])
    (folder / "text.jpg").write_text("not a photo")
    return folder


def pieces_added(trips):
    adding = trips.naming("task_from_upload")
    words = (word for trip in adding for command in trip for word in command)
    return [bytes(word) for word in words if isinstance(word, bytes | bytearray | memoryview)]


def sent_whole(album, trips):
    """How many of the files went to the pool as they are."""
    sent = b"".join(pieces_added(trips))
    return sum(file.read_bytes() in sent for file in album.glob("?.jpg"))


def segmenter(model):
    return model({"x": ("float32", ["n", 3, 32, 32])}, [("Relu", ["x"], "y")], name="parts.onnx")


@pytest.mark.parametrize("kind", ["geometry", "detect", "masks", "draw", "then"])
def test_photos_give_the_same_results_wherever_they_are_decoded(
    site, far, trips, model, album, tmp_path, kind
):
    detector = write_detector(model, {"y": dense_rows(CELLS).T})
    colours, pictures = write_colour_classifier(model), tmp_path / "pictures"
    path, options = {
        "geometry": (colours, {"geometry": True, "preprocess": "imagenet"}),
        "detect": (detector, {"detect": True}),
        "masks": (segmenter(model), {"masks": pictures, "preprocess": "unit"}),
        "draw": (detector, {"detect": True, "draw": pictures}),
        "then": (detector, {"detect": True, "then": f"{colours} --top-k 2 --preprocess unit"}),
    }[kind]

    def outcome(pool):
        trips.clear()
        with edgepool.Pipeline(path, pool, backends="reference", **options) as pipeline:
            records = repr(list(pipeline.stream(album)))
        files = {x.name: x.read_bytes() for x in pictures.glob("*.[jp][pn]g")}
        for name in files:
            (pictures / name).unlink()
        return records, files

    wanted = outcome(None)
    assert wanted[0].count("'error'") == 2
    assert len(wanted[1]) == 3 * (kind in ("masks", "draw"))
    assert outcome(far) == wanted
    assert sent_whole(album, trips) == (3 if kind in ("draw", "then") else 0)


def test_a_job_that_the_client_shrank_resumes_where_the_boards_decode(
    site, far, model, album, tmp_path, monkeypatch, trips
):
    path, out = write_colour_classifier(model), tmp_path / "out.npz"
    options, keep = {"batch_size": 1, "backends": "reference", "preprocess": "unit"}, FileSink.keep

    def interrupted(sink, batch):
        if keep(sink, batch) and len(batch):
            raise KeyboardInterrupt
        return 1

    with monkeypatch.context() as patch, edgepool.Pipeline(path, far, **options) as pipeline:
        patch.setattr(FileSink, "keep", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pipeline(album, partial=True, out=out)
    trips.clear()
    with (
        site.network.visiting("hub"),
        edgepool.Pipeline(path, site.cluster.url, **options) as pipeline,
    ):
        found = pipeline(album, partial=True, out=out)
    assert sent_whole(album, trips) == 2
    wanted = edgepool.Pipeline(path, **options)(album, partial=True)
    np.testing.assert_array_equal(found["y"], wanted["y"])
    assert found.failures == wanted.failures


def test_a_submitted_job_is_shrunk_too(site, far, model, album, trips):
    path = write_colour_classifier(model)
    job = far.submit(path, album, preprocess="unit")
    assert sent_whole(album, trips) == 0
    found = job.result(partial=True)
    wanted = edgepool.Pipeline(path, backends="reference", preprocess="unit")(album, partial=True)
    np.testing.assert_array_equal(found["y"], wanted["y"])
    assert (found.ids, found.failures) == (wanted.ids, wanted.failures)
    assert (job.status()["rows"], job.status()["failed"]) == (5, 2)


def test_a_photo_that_the_client_has_no_memory_for_fails_alone(far, model, album, monkeypatch):
    read, large = upright.read_upright, (album / "1.jpg").read_bytes()

    def limited(content, framing):
        if content == large:
            raise MemoryError
        return read(content, framing)

    monkeypatch.setattr(upright, "read_upright", limited)
    found = far.run(write_colour_classifier(model), album, partial=True, preprocess="unit")
    assert found.ids == ["0.jpg", "2.jpg"]
    assert "client ran out of memory" in found.failures["1.jpg"]
