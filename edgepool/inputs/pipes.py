"""Standard input, named pipes and process substitution, as files that can be read twice."""

import os
import re
import shutil
import stat
import tempfile
import weakref
from pathlib import Path, PosixPath

from edgepool.inputs.source import CHUNK_BYTES
from edgepool.inputs.spool import keeping, nameless_file

STDIN = Path("/dev/stdin")
_DESCRIPTOR = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")
_SIGNATURES = {
    rb"PAR1": ".parquet",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04.{26}[^\0]*?\.npy": ".npz",
    rb"PK\x03\x04": ".zip",
    rb".{257}ustar": ".tar",
    rb"\x1f\x8b": ".gz",
    rb"\xff\xd8\xff": ".jpg",
    rb"\x89PNG": ".png",
    rb"RIFF....WAVE": ".wav",
    rb"fLaC": ".flac",
    rb"OggS\0": ".ogg",
    rb"ID3[\2-\4]": ".mp3",
    rb"\0...ftyp(isom|mp4|qt|M4A)": ".mp4",
    rb"\x1a\x45\xdf\xa3": ".mkv",
    rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\n]*"\s*:': ".jsonl",
}


class Piped(PosixPath):
    """Shows as the path that the user gave, and opens as the `content` that came from it.

    Its suffix is that of the content's format, or empty for text whose format does not show.
    """

    content: str
    told_suffix: str
    held: object
    """Whatever must last as long as the path does."""

    def __fspath__(self) -> str:
        return getattr(self, "content", str(self))

    @property
    def suffix(self) -> str:
        return getattr(self, "told_suffix", super().suffix)


def rereadable(path: Path) -> Path:
    """The path itself, unless it is a pipe or a file descriptor."""
    mode = path.stat().st_mode
    is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or (path == STDIN and os.isatty(0))
    if not (is_stream or (stat.S_ISREG(mode) and _DESCRIPTOR.fullmatch(str(path)))):
        return path
    piped = Piped(path)
    piped.content = _copy(path, piped) if is_stream else str(path)
    with open(piped.content, "rb") as file:
        piped.told_suffix = path.resolve().suffix or _suffix(file.read(512))
    return piped


def under_a_name(path: Path) -> Path:
    """Photos, lists of them and archives are told by their names, so a pipe is given one."""
    if not isinstance(path, Piped):
        return path
    suffix = {"": ".txt", ".gz": ".tar.gz"}.get(path.suffix, path.suffix)
    folder = tempfile.mkdtemp(prefix="edgepool-pipe-")
    link = Piped(folder, Path(path.name).stem + suffix)
    link.symlink_to(path.content)
    link.held = path
    weakref.finalize(link, shutil.rmtree, folder, ignore_errors=True)
    return link


def _copy(path: Path, owner: Piped) -> str:
    """Gives the path of a copy, which lasts as long as its `owner`."""
    with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as stream, keeping():
        copy = nameless_file(owner)
        with open(copy.fileno(), "wb", closefd=False) as buffered:
            shutil.copyfileobj(stream, buffered, CHUNK_BYTES)
    return f"/proc/self/fd/{copy.fileno()}"


def _suffix(start: bytes) -> str:
    return next((y for x, y in _SIGNATURES.items() if re.match(x, start, re.DOTALL)), "")
