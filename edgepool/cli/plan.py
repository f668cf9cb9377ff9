"""`edgepool plan`."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from edgepool.cli.arguments import model_argument
from edgepool.cli.console import json_flag, precision_lines, print_json
from edgepool.cli.pool_option import connected, pool_option
from edgepool.cli.shape_option import known_shapes, shape_option
from edgepool.jobs.flags import WORD, takes_job_options
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions
from edgepool.scheduler.options import flag

if TYPE_CHECKING:
    from edgepool.ops.compiler.tensor import TensorInfo
    from edgepool.ops.graph.frozen import FrozenGraph
    from edgepool.ops.runtime.survey import Survey


_Planned: TypeAlias = "tuple[FrozenGraph, Survey, dict[str, Any]]"
_WITHOUT_INPUTS = {"backends", "split", "require", "precision", "threads"}


@click.command()
@model_argument
@click.argument("inputs", type=WORD, nargs=-1, metavar="[INPUT]...", help="Plan the job on these.")
@shape_option
@pool_option
@json_flag
@takes_job_options
def plan(
    model: str,
    options: JobOptions,
    inputs: tuple[str, ...],
    shape: tuple[str, ...],
    pool: str | None,
    as_json: bool,
) -> None:
    """Show a model's stages, backends and precisions.

    With inputs it takes a job's options, and shows the mix that `--precision auto` chooses.
    """
    from edgepool.cli.workload_precision import precisions
    from edgepool.jobs.local import local_stages
    from edgepool.ops.runtime.registry import NAMES, checked_names
    from edgepool.scheduler.ledger.status import read_fleet
    from edgepool.scheduler.planning.explain import explain, explain_here

    named = checked_names(options.backends) if options.backends else None
    with connected(pool) if pool else contextlib.nullcontext() as client:
        if rows := list(inputs or options.calibrate or ()):
            graph, survey, more = _of_job(model, rows, options, client and client.engine)
        else:
            graph, survey, more = _of_model(model, shape, options)
        slots = read_fleet(client.link).open if client else None
    if slots is None:
        found = explain_here(survey, *local_stages(graph, survey, named, options.split))
    else:
        found = explain(graph, survey, named or NAMES, options.split, options.require, slots)
    by_node = precisions(graph, survey, "neon")
    for workload in found["workloads"]:
        workload["precision"] = by_node[workload["id"]]
    (print_json if as_json else _print_plan)({**found, **more})


def _of_job(model: str, inputs: list[str], options: JobOptions, engine: Any) -> _Planned:
    from edgepool.jobs.local import LocalEngine
    from edgepool.jobs.model import JobModel
    from edgepool.jobs.narrowing import in_precision
    from edgepool.jobs.opening import open_inputs

    loaded = JobModel(model, options)
    pipeline, _ = in_precision(engine or LocalEngine(options), loaded, open_inputs(loaded, inputs))
    graph, survey = pipeline.graph, pipeline.survey
    return graph, survey, _shapes(graph, survey, survey.tensors) | pipeline.form.precisions


def _of_model(model: str, shape: tuple[str, ...], options: JobOptions) -> _Planned:
    """Which workloads are in 8 bits does not depend much on the scales, so noise sets those."""
    from edgepool.cli.timing import in_precision_on_noise
    from edgepool.graph import as_graph
    from edgepool.ops.runtime.survey import survey_assuming

    others = [flag(name) for name in options.given() if name not in _WITHOUT_INPUTS]
    if needy := others + ["--precision auto"] * (options.precision == "auto"):
        raise InputError(f"{needy[0]} needs the job's inputs. Name them after the model.")
    graph = as_graph(model)
    known = known_shapes(graph, shape)
    graph = in_precision_on_noise(graph, known, options.precision)
    survey = survey_assuming(graph, known)
    return graph, survey, _shapes(graph, survey, known)


def _shapes(
    graph: "FrozenGraph", survey: "Survey", known: Mapping[str, "TensorInfo"]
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
        ["STAGE", "WORKLOAD", "KIND", "BACKEND", "PRECISION", "MULTIPLICATIONS", "REFUSED BY"],
        (
            [
                *(workload[column] for column in ("stage", "id", "kind", "backend", "precision")),
                f"{workload['multiplications']:,}",
                "; ".join(f"{name}: {why}" for name, why in workload["refused"].items()),
            ]
            for workload in found["workloads"]
        ),
    )
    lines = [line for numbered in enumerate(found["stages"]) for line in _stage_lines(*numbered)]
    lines += precision_lines(found)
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
