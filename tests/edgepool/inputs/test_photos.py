"""Which files become rows, under which ids, and which saved rows still hold."""

import hashlib
import json
import os
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import inflate64
import numpy as np
import pytest
from PIL import Image

from edgepool.append_log import AppendLog, batch_to_entry
from edgepool.inputs import listing
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.source import stamp
from edgepool.jobs.provenance import provenance
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions
from edgepool.outputs.journal import FORMAT
from tests.support.photos import scene, srgb_profile, swapped_profile


def put(*names, size=(4, 4), **options):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (9, 9, 9)).save(name, **options)


def source(*paths):
    return PhotoSource(list(map(Path, paths)), "x", None)


def ids(*paths):
    return list(source(*paths).ids())


def test_a_named_file_is_a_row_and_a_skipped_one_is_named(run, identity, lines):
    put("album/a.jpg", "album/b.avif")
    put("album/scan", format="PNG")
    for n in range(4):
        Path(f"album/{n}.cr3").write_text("raw")
    job = identity(3, 4, 4), "--preprocess=raw", "--overwrite", "-o", "out.jsonl"
    run(*job, "album/a.jpg", "album/b.avif", "album/scan", "album/0.cr3", expect=3)
    assert [line["id"] for line in lines("out.jsonl")] == ["a.jpg", "b.avif", "scan"]
    assert "not a JPEG" in lines("out.jsonl.errors.jsonl")[0]["error"]
    message = run(*job, "album").message
    assert "'album/0.cr3'" in message
    assert "album/scan" not in message
    assert "album/scan" in run(*job, "album", "--list-skipped").message


@pytest.mark.parametrize("given", ["album", "album/**", "album/**/*.png", "album/*", "al*/**/*"])
def test_links_give_each_file_once(given):
    put("album/a.png", "album/sub/b.png", "elsewhere/c.png")
    links = {"back": ".", "again": ".", "sub/up": "..", "best": "sub", "more": "../elsewhere"}
    for name, target in links.items():
        Path("album", name).symlink_to(target)
    assert [id.removeprefix("album/") for id in ids(given)] == ["a.png", "more/c.png", "sub/b.png"]


def test_globs_and_brackets():
    put("[raw]/a.png", "[raw]/b [1].png", "[raw]/deep/c.png", "r/d.png")
    assert ids("[raw]/*.png") == ["a.png", "b [1].png"]
    assert ids("[raw]/* [1].png") == ["b [1].png"]
    assert ids("*/[ad].png") == ["[raw]/a.png", "r/d.png"]
    assert ids("**/[raw]/*/*.png") == ["[raw]/deep/c.png"]
    assert listing.matching(Path("[raw]/a.*")) == [Path("[raw]/a.png")]


def test_deep_folders(refusal, identity):
    put("a.png")
    script = "import os\nfor _ in range(1100): os.mkdir('{0}'); os.chdir('{0}')\nopen('a.png', 'w')"
    try:
        for name in ("d", "longer"):
            subprocess.run([sys.executable, "-c", script.format(name)], check=True)
        assert ids("d") == ids("d/**/*.png") == ["d/" * 1099 + "a.png"]
        assert "name too long" in refusal(identity(3, 4, 4), "longer", "--preprocess=raw")
    finally:
        subprocess.run(["rm", "-rf", "d", "longer"], check=True)  # `shutil` would recurse.


def test_no_two_names_share_an_id():
    put(*map(os.fsdecode, [b"\xe9.png", b"\\xe9.png", b"\\x5cxe9.png", b"a\\b.png"]))
    assert set(ids(".")) == {"\\xe9.png", "\\x5cxe9.png", "\\x5cx5cxe9.png", "a\\b.png"}


@pytest.mark.parametrize("has_inodes", [True, False])
def test_shards_with_equal_names_sizes_and_times(monkeypatch, has_inodes):
    """No call sets a file's change time, so the listing is made to overlook times."""
    for grey, shard in enumerate("ab"):
        Path(shard).mkdir()
        Image.new("L", (4, 4), grey).save(f"{shard}/x.bmp")
    listed = listing._file
    equal = {"version": b"1"} if has_inodes else {"version": b"1", "inode": b"0"}
    monkeypatch.setattr(listing, "_file", lambda *found: listed(*found)._replace(**equal))
    assert source("a").fingerprint != source("b").fingerprint
    if has_inodes:
        assert source("a").stamps() != source("b").stamps()


def patch_zip(offset, format, *values):
    """Changes fields of the only member's entry in the central directory."""
    content = bytearray(Path("a.zip").read_bytes())
    struct.pack_into(format, content, content.rfind(b"PK\1\2") + offset, *values)
    Path("a.zip").write_bytes(content)


def write_zip(method, content):
    with zipfile.ZipFile("a.zip", "w", 0 if method == 9 else method, compresslevel=1) as archive:
        if method != 9:
            return archive.writestr("a.png", content)
        deflater = inflate64.Deflater()
        archive.writestr("a.png", deflater.deflate(content) + deflater.flush())
    patch_zip(10, "<H", method)
    patch_zip(16, "<I", zipfile.crc32(content))
    return patch_zip(24, "<I", len(content))


@pytest.mark.parametrize("method", [8, 9, 12, 14], ids=["deflate", "deflate64", "bzip2", "lzma"])
def test_a_zip_member_is_unpacked_no_further_than_it_states(method):
    write_zip(method, content := scene().tobytes())
    assert next(source("a.zip").chunks(None)).columns["x"] == [content]
    write_zip(method, bytes(size := 40 * 2**20))
    patch_zip(24, "<I", 1000)
    tracemalloc.start()
    (reason,) = next(source("a.zip").chunks(None)).failures.values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "larger than the 1,000 bytes" in reason
    assert peak < size * 0.9


SHORT_OF_MEMORY = """
import resource, psutil, edgepool.jobs.flow, edgepool.jobs.local, edgepool.ops.rows.pixels
from edgepool.cli import main
room = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (room, room))
main()
"""


def test_a_photo_too_large_for_the_memory_fails_alone(identity, lines):
    put("a.png", "c.png")
    Image.new("1", (10_000, 10_000)).save("b.png", transparency=0)
    job = identity(3, 4, 4), "*.png", "--preprocess=raw", "--batch-size=3", "-o", "out.jsonl"
    command = [sys.executable, "-c", SHORT_OF_MEMORY, "run", "--backends=reference", "--threads=1"]
    assert subprocess.run([*command, *job]).returncode == 3
    assert [line["id"] for line in lines("out.jsonl")] == ["a.png", "c.png"]
    assert "out of memory" in lines("out.jsonl.errors.jsonl")[0]["error"]


def save_in_format_1(names, shape, is_published=False, **options):
    """A journal in which the photos of `album` with these names gave -1 everywhere."""
    origin = provenance("model.onnx", JobOptions(**options), {}, True, ())
    recipe = hashlib.sha256(json.dumps([origin, None]).encode()).hexdigest()
    files = [(name.encode(), os.stat(f"album/{name}")) for name in names]
    rows = [(id, b"%d %d %d" % (x.st_size, x.st_mtime_ns, x.st_ctime_ns)) for id, x in files]
    inputs = hashlib.sha256(b"".join(b"%s\0%s\0" % row for row in rows)).hexdigest()
    with open("out.jsonl.resume", "w+b", buffering=0) as file:
        log = AppendLog(file)
        header = {"format": FORMAT, "version": 1, "count": len(names)}
        log.append(header | {"recipe": recipe, "inputs": inputs})
        results = np.full((len(names), *shape), -1, np.float32)
        log.append(batch_to_entry(Batch(np.arange(len(names)), {"y": results})))
        if is_published:
            log.append({"stamps": np.array([stamp(row) for row in rows], np.uint64)})
            log.append({"published": True})


def kept(lines):
    return [line["id"] for line in lines("out.jsonl") if np.max(line["outputs"]["y"]) == -1]


@pytest.mark.parametrize("is_retry", [False, True])
def test_format_1_resumes_but_for_the_corrected_photos(run, identity, lines, is_retry):
    put("album/\\xe9.png", "album/a.avif", "album/b.tif", "album/sub/c.png")
    put("album/srgb.jpg", icc_profile=srgb_profile())
    put("album/wide.jpg", icc_profile=swapped_profile())
    Image.new("F", (4, 4), 0.5).save("album/real.tif")
    Path("album/link").symlink_to("sub")
    old = ["\\xe9.png", "b.tif", "link/c.png", "real.tif", "srgb.jpg", "sub/c.png", "wide.jpg"]
    job = identity(3, 4, 4), "album", "--preprocess=raw", "-o", "out.jsonl"
    if is_retry:
        Path("album/link").unlink()
        old.remove("link/c.png")
    save_in_format_1(old, (3, 4, 4), is_retry, preprocess="raw")
    assert run(*job, *["--retry-failed"] * is_retry).summary["rows"] == 7
    assert kept(lines) == ["\\x5cxe9.png", "b.tif", "srgb.jpg", "sub/c.png"]


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("ViT", {"size": 8}, ["even.png", "odd.png"]),
        ("DeiT", {"size": 10, "crop_size": 8}, ["even.png", "odd.png"]),
        ("CLIP", {"size": 8, "crop_size": 8}, ["even.png"]),
        ("ConvNext", {"size": 8, "crop_pct": 1, "resample": 3}, ["even.png"]),
        ("Levit", {"size": 8, "crop_size": 8, "resample": 3}, None),
        ("Owlv2", {"size": 8}, None),
    ],
)
def test_format_1_resumes_unless_the_config_is_read_anew(
    run, identity, lines, name, keys, expected
):
    """The long side of odd.png is resized to 13.6, which was rounded up and is now rounded down."""
    put("album/even.png", size=(20, 10))
    put("album/odd.png", size=(17, 10))
    config = {"image_processor_type": f"{name}ImageProcessor", "image_mean": 0, "image_std": 1}
    Path("preprocessor_config.json").write_text(json.dumps(config | keys))
    job = identity(3, 8, 8), "album", "-o", "out.jsonl"
    save_in_format_1(["even.png", "odd.png"], (3, 8, 8))
    if expected is None:
        assert "corrected such results" in run(*job, expect=2).message
    else:
        run(*job)
        assert kept(lines) == expected


def test_a_list_or_a_tar_with_a_name_of_a_gigabyte_is_refused():
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**30
    Path("a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    Path("a.txt").write_text("a.png\n" + "x" * 100)
    for name, cause in ("a.tar", "a header claims"), ("a.txt", "has a line of more than"):
        os.truncate(name, 2**30 + 4096)
        with pytest.raises(InputError, match=cause):
            source(name)
