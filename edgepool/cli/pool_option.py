"""How a command is told which pool to use."""

import os
import sys
from typing import TYPE_CHECKING

import click

from edgepool.jobs.flags import WORD

if TYPE_CHECKING:
    from edgepool.pool import Pool

pool_option = click.option(
    "--pool",
    type=WORD,
    metavar="URL",
    envvar="EDGEPOOL_URL",
    show_envvar=True,
    help="The URL that `edgepool broker` printed, or a file that holds it.",
)


def connected(url: str | None) -> "Pool":
    from edgepool.pool import Pool

    return Pool(url)


def restart_without_secret(url: str | None) -> None:
    """Moves a typed URL into the environment, since a forked child shows its parent's arguments."""
    if not url or "@" not in url:
        return
    blanked = {url: "", f"--pool={url}": "--pool="}
    arguments = [blanked.get(word, word) for word in sys.orig_argv[1:]]
    if arguments != sys.orig_argv[1:]:
        os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, "EDGEPOOL_URL": url})
