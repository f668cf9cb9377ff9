"""`edgepool plan`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgepool.cli.console import JsonFlag, print_json
from edgepool.cli.job_options import ModelArgument
from edgepool.cli.pool_option import PoolOption, connected
from edgepool.cli.shape_option import ShapeOption, known_shapes
from edgepool.options import JobOptions

if TYPE_CHECKING:
    from edgepool.ops.compiler.tensor import TensorInfo
    from edgepool.ops.graph.frozen import FrozenGraph
    from edgepool.ops.runtime.survey import Survey

commands = typer.Typer()


@commands.command()
def plan(
    model: ModelArgument,
    shape: ShapeOption = None,
    backends: Annotated[str | None, typer.Option(metavar="LIST", help="Allow only these.")] = None,
    split: Annotated[str, typer.Option(metavar="auto|workload", help="Where to cut.")] = "auto",
    require: Annotated[
        list[str] | None, typer.Option(metavar="TAG", help="Use only workers with this tag.")
    ] = None,
    pool: PoolOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each workload of a model, its backend, why others refused it, and the stages."""
    from edgepool.hub import model_file
    from edgepool.jobs.local import local_stages
    from edgepool.ops.runtime.registry import NAMES, checked_names, present
    from edgepool.ops.runtime.survey import survey_assuming
    from edgepool.scheduler.importers import load_model
    from edgepool.scheduler.ledger.status import read_fleet
    from edgepool.scheduler.planning.explain import explain, explain_here

    options = JobOptions.of(backends=backends, split=split, require=require)
    named = checked_names(options.backends) if options.backends else None
    graph = load_model(model_file(model))
    known = known_shapes(graph, shape)
    survey = survey_assuming(graph, known)
    if pool:
        with connected(pool) as client:
            slots = read_fleet(client.link).open
        found = explain(graph, survey, named or NAMES, options.split, options.require, slots)
    else:
        allowed = named or [*present(), "reference"]
        found = explain_here(survey, *local_stages(graph, survey, allowed, options.split))
    (print_json if as_json else _print_plan)({**found, **_shapes(graph, survey, known)})


def _shapes(
    graph: "FrozenGraph", survey: "Survey", known: dict[str, "TensorInfo"]
) -> dict[str, Any]:
    shapes = {port.name: list(survey.tensors[port.name].shape) for port in graph.inputs}
    fixed = {port.name for port in graph.inputs if port.dims == tuple(shapes[port.name])}
    assumed = {name: shape for name, shape in shapes.items() if name not in {*known, *fixed}}
    return {"inputs": shapes, "assumed": assumed}


def _print_plan(found: dict[str, Any]) -> None:
    from edgepool.cli.display import print_table, printable

    lines = [
        f"Input {name}: {'x'.join(map(str, shape)) or 'a scalar'}"
        + (" (assumed; set it with --shape)" if name in found["assumed"] else "")
        for name, shape in found["inputs"].items()
    ]
    print("\n".join(map(printable, lines)), end="\n\n")
    print_table(
        ["STAGE", "WORKLOAD", "KIND", "BACKEND", "MULTIPLICATIONS", "REFUSED BY"],
        (
            [
                *(workload[column] for column in ("stage", "id", "kind", "backend")),
                f"{workload['multiplications']:,}",
                "; ".join(f"{name}: {why}" for name, why in workload["refused"].items()),
            ]
            for workload in found["workloads"]
        ),
    )
    lines = [line for numbered in enumerate(found["stages"]) for line in _stage_lines(*numbered)]
    if found.get("problem"):
        lines.append(f"This pool cannot run the model. {found['problem']}.")
    print("\n" + "\n".join(map(printable, lines)))


def _stage_lines(index: int, stage: dict[str, Any]) -> list[str]:
    from edgepool.scheduler.units import megabytes

    lines = [f"Stage {index}: {len(stage['workloads'])} workloads on {stage['backend']}"]
    if "slots" not in stage:
        return lines
    lines[0] += f", with {megabytes(stage['weights'])} of weights"
    lines += [
        f"  {slot['worker']}/{slot['slot']} runs it on {slot['backend']}, "
        f"in about {slot['seconds'] * 1e3:.3g} ms a row"
        for slot in stage["slots"]
    ]
    lines += [f"  {name} does not: {why}" for name, why in stage["passed_over"].items()]
    transfer = f"{stage['bytes_out']:,} bytes a row, about {stage['transfer_seconds'] * 1e3:.3g} ms"
    return [*lines, f"  It sends on {transfer}: {stage['reason']}."]
