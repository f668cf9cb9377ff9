"""`edgepool bench`."""

from typing import Any

import click

from edgepool.cli.arguments import model_argument
from edgepool.cli.console import COUNT, json_flag, print_json
from edgepool.cli.shape_option import known_shapes, shape_option
from edgepool.options import JobOptions


@click.command()
@model_argument
@shape_option
@click.option("--backends", metavar="LIST", help="Allow only these.")
@click.option("--threads", type=COUNT, metavar="N", help="For the CPU's kernels.")
@click.option("--batch-size", type=COUNT, metavar="N", help="Rows in each call.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3,
    metavar="S",
    help="About how long to time for.",
)
@click.option(
    "--precision", multiple=True, metavar="LIST", help="Compare float16, int8 or all with float32."
)
@json_flag
def bench(
    model: str,
    shape: tuple[str, ...],
    backends: str | None,
    threads: int | None,
    batch_size: int | None,
    seconds: float,
    precision: tuple[str, ...],
    as_json: bool,
) -> None:
    """Time a model on this board: each workload, and rows a second."""
    from edgepool.cli.timing import compare, measure
    from edgepool.graph import as_graph

    graph = as_graph(model)
    known, how = known_shapes(graph, shape), (backends, threads, batch_size, seconds)
    found = (
        compare(graph, known, _listed(precision), *how)
        if precision
        else measure(graph, known, *how)
    )
    (print_json if as_json else _print_timings)(found)


def _listed(given: tuple[str, ...]) -> list[str]:
    """`auto` chooses among them all, so it stands for `all` here."""
    names = [name.strip() for entry in given for name in entry.split(",")]
    if {"all", "auto"}.intersection(names):
        return ["float32", "float16", "int8"]
    return [JobOptions.of(precision=name).precision for name in names]


def _print_timings(found: dict[str, Any]) -> None:
    from edgepool.cli.display import print_table, printable

    total = sum(workload["seconds"] for workload in found["workloads"])
    print_table(
        ["WORKLOAD", "KIND", "BACKEND", "MS A ROW", "SHARE", "G MULTIPLICATIONS/S"],
        (
            [
                *(workload[column] for column in ("id", "kind", "backend")),
                f"{workload['seconds'] * 1e3:.4f}",
                f"{workload['seconds'] / total:.1%}",
                f"{workload['multiplications'] / workload['seconds'] / 1e9:.1f}",
            ]
            for workload in found["workloads"]
        ),
    )
    shapes = ", ".join(f"{n} {'x'.join(map(str, sides))}" for n, sides in found["inputs"].items())
    print(printable(f"Inputs: {shapes}"))
    print(f"{found['rows_per_second']:,.1f} rows a second, in calls of {found['batch_size']} rows.")
    print(f"{found['latency_seconds'] * 1e3:.3f} ms for one row alone.")
    if speeds := found.get("precisions"):
        print(f"Those figures are for {found['precision']}.\n")
        print_table(
            ["PRECISION", "ROWS A SECOND", "OVER FLOAT32"],
            (
                [name, f"{own['rows_per_second']:,.1f}", f"{own['speed_up']:.2f}"]
                if own
                else [name, "not on this machine", ""]
                for name, own in speeds.items()
            ),
        )
