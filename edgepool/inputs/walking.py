"""Finds the files in a folder, or those that match a glob, through any links and at any depth."""

import fnmatch
import glob
import heapq
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgepool.inputs.source import unreadable

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_LITTER |= {"icon\r", "__macosx", "@eadir", "#recycle", "lost+found"}
_ANY_FOLDERS = "**"
_SHOWN_CHARACTERS = 200

_Steps = frozenset[int]
"""The places in a pattern of the parts that a folder's entries may match next."""


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def split_pattern(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The fixed start of a glob, and its other parts. A folder such as `[raw]` is no pattern."""
    for count, part in enumerate(path.parts):
        if glob.escape(part) != part and not os.path.isdir(Path(*path.parts[: count + 1])):
            return Path(*path.parts[:count]), path.parts[count:]
    return path, ()


def walk(root: Path, parts: Sequence[str], repeats: bool = False) -> Iterator[tuple[str, str]]:
    """Each matching file's path within `root`, and its whole path, in no order.

    A folder that matches stands for all that is in it, unless the pattern has `**`. A folder that
    links lead to is listed once, by the way that has the fewest links. With `repeats` it is listed
    by every way that does not pass through itself.
    """
    last = {len(parts) - 1} if parts else set()
    if _ANY_FOLDERS not in parts:
        parts = (*parts, _ANY_FOLDERS)
    last.add(len(parts) - 1)
    queue: list[tuple[int, str, _Steps, dict[tuple[int, int], _Steps]]]
    queue = [(0, "", _with_skips(parts, {0}), {})] if os.path.isdir(root) else []
    while queue:
        links, prefix, steps, seen = heapq.heappop(queue)
        folder = os.path.join(root, prefix)
        try:
            status = os.stat(folder)
            seen = dict(seen) if repeats else seen
            done = seen.get((status.st_dev, status.st_ino), frozenset())
            if not (steps := steps - done):
                continue
            seen[status.st_dev, status.st_ino] = done | steps
            wanted, given = ([parts[step] for step in some & last] for some in (steps, done))
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_litter(name := entry.name):
                        continue
                    if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                        if _matches(name, wanted) and not _matches(name, given):
                            yield prefix + name, entry.path
                    elif inside := _steps_inside(name, parts, steps):
                        way = links + entry.is_symlink(), f"{prefix}{name}/"
                        heapq.heappush(queue, (*way, inside, seen))
        except OSError as error:
            shown = folder[:_SHOWN_CHARACTERS] + "..." * (len(folder) > _SHOWN_CHARACTERS)
            raise unreadable(shown, error) from None


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """Brackets match one of the characters in them, or themselves."""
    return _ANY_FOLDERS in patterns or any(
        fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
        for pattern in patterns
    )


def _steps_inside(folder: str, parts: Sequence[str], steps: _Steps) -> _Steps:
    matched = (step for step in steps if _matches(folder, [parts[step]]))
    return _with_skips(parts, {step + (parts[step] != _ANY_FOLDERS) for step in matched})


def _with_skips(parts: Sequence[str], steps: set[int]) -> _Steps:
    """`**` may stand for no folder at all."""
    for step, part in enumerate(parts):
        if step in steps and part == _ANY_FOLDERS:
            steps.add(step + 1)
    return frozenset(steps - {len(parts)})
