"""Finds a model, and the publisher's files beside it, on disk or on Hugging Face."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from edgepool.extras import needs_extra
from edgepool.ops.cache import cache_folder
from edgepool.ops.errors import ModelError
from edgepool.scheduler.importers.cached import external_locations

_SCHEME = "hf:/"
"""One slash, since `Path` turns hf:// into hf:/."""

_ADDRESS = re.compile(r"hf://?([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")
_MODEL_FOLDERS = ("onnx", "tflite", "0_Transformer")
"""Publishers put exports in these, and keep the configs one level up."""

_DOWNLOADS = 8


class _Absent(ModelError):
    """The repository has no such file, as opposed to the hub being out of reach."""


def model_file(model: str | os.PathLike[str]) -> Path:
    """The path of a model, which is fetched first if it is an hf://OWNER/REPO/FILE."""
    address = os.fspath(model)
    if not address.startswith(_SCHEME):
        return Path(address)
    repository, revision, name = _parts(address)
    path = _fetch(address, name)
    if not (weights := external_files(path)):
        return path
    # The hub's own cache is made of links, which the `onnx` package does not follow to weights.
    folder = cache_folder() / "hub" / (f"{repository}@{revision}" if revision else repository)
    names = [name, *(str(PurePosixPath(name).parent / file) for file in weights)]
    with ThreadPoolExecutor(_DOWNLOADS) as threads:
        path, *_ = threads.map(lambda name: _fetch(address, name, folder), names)
    return path


def external_files(model: Path) -> list[str]:
    """The files within its own folder where an ONNX model keeps weights, sorted by name."""
    names = external_locations(model)
    return [n for n in names if n and not os.path.isabs(n) and ".." not in Path(n).parts]


def beside(model: str | os.PathLike[str] | None, name: str) -> Path | None:
    """The publisher's file of that name, if there is one."""
    if model is None:
        return None
    address = os.fspath(model)
    is_remote = address.startswith(_SCHEME)
    own = PurePosixPath(_parts(address)[2] if is_remote else os.path.abspath(address)).parent
    folders = [own]
    while folders[-1].name in _MODEL_FOLDERS:
        folders.append(folders[-1].parent)
    for folder in folders:
        with contextlib.suppress(_Absent):  # A job that needs the file says that it is missing.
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
        raise (_Absent if _is_absent(error, repository, revision, name) else ModelError)(
            f"Cannot fetch {name} of {repository} from Hugging Face: {cause}\n"
            "Check the name and the network. A private repository needs HF_TOKEN, and "
            "HF_HUB_OFFLINE=1 uses only what was fetched before."
        ) from None


def _is_absent(error: Exception, repository: str, revision: str | None, name: str) -> bool:
    """Without a network, the cache remembers what was missing. HF_HUB_OFFLINE trusts it wholly."""
    from huggingface_hub import _CACHED_NO_EXIST, constants, try_to_load_from_cache

    responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
    is_unknown = any(getattr(response, "status_code", None) == 404 for response in responses)
    remembered = try_to_load_from_cache(repository, name, revision=revision)
    return is_unknown or constants.HF_HUB_OFFLINE or remembered is _CACHED_NO_EXIST
