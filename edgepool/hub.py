"""Finds a model, and the publisher's files beside it, on disk or on Hugging Face."""

import contextlib
import mmap
import os
import re
from pathlib import Path, PurePosixPath

from edgepool.extras import needs_extra
from edgepool.ops.cache import cache_folder
from edgepool.ops.errors import ModelError

_SCHEME = "hf:/"
"""A `Path` made of an address has lost its second slash."""

_ADDRESS = re.compile(r"hf://?([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")
_MODEL_FOLDERS = ("onnx", "tflite")
"""Publishers put exports in these, and keep the configs one level up."""


def model_file(model: str | os.PathLike[str]) -> Path:
    """The path of a model, which is fetched first if it is an hf://OWNER/REPO/FILE."""
    address = os.fspath(model)
    if not address.startswith(_SCHEME):
        return Path(address)
    name = _parts(address)[2]
    path = _fetch(address, name)
    for weights in (f"{name}_data", f"{name}.data"):
        if _mentions(path, PurePosixPath(weights).name):
            # The hub's own cache is made of links, and external weights may not be a link.
            folder = cache_folder() / "hub" / _parts(address)[0]
            _fetch(address, weights, folder)
            return _fetch(address, name, folder)
    return path


def beside(model: str | os.PathLike[str] | None, name: str) -> Path | None:
    """The publisher's file of that name, if there is one."""
    if model is None:
        return None
    address = os.fspath(model)
    is_remote = address.startswith(_SCHEME)
    own = PurePosixPath(_parts(address)[2] if is_remote else os.path.abspath(address)).parent
    for folder in [own, own.parent] if own.name in _MODEL_FOLDERS else [own]:
        with contextlib.suppress(ModelError):  # A job that needs the file says that it is missing.
            path = _fetch(address, str(folder / name)) if is_remote else Path(folder / name)
            if path.is_file():
                return path
    return None


def _parts(address: str) -> tuple[str, str | None, str]:
    if not (match := _ADDRESS.fullmatch(address)):
        raise ModelError(f"A model on Hugging Face is written hf://OWNER/REPO/FILE, not {address}.")
    return match[1], match[2], match[3]


def _fetch(address: str, name: str, folder: Path | None = None) -> Path:
    repository, revision, _ = _parts(address)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with needs_extra("hub", address):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(repository, name, revision=revision, local_dir=folder))
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot fetch {name} of {repository} from Hugging Face: {cause}\n"
            "Check the name and the network. A private repository needs HF_TOKEN."
        ) from None


def _mentions(path: Path, name: str) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(name.encode()) >= 0
