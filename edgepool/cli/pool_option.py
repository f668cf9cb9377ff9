"""How a command is told which pool to use."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from edgepool.pool.client import Pool

PoolOption = Annotated[
    str | None,
    typer.Option(
        "--pool",
        metavar="URL",
        envvar="EDGEPOOL_URL",
        help="The URL that `edgepool broker` printed, or a file that holds it.",
    ),
]


def connected(url: str | None) -> "Pool":
    from edgepool.pool.client import Pool

    return Pool(url)
