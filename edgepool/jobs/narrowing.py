"""Where a job takes its precision. One in float32 imports nothing of the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from edgepool.inputs.memory import detached, row_count
from edgepool.jobs.engine import Engine
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import Opened, open_inputs
from edgepool.ops.errors import InputError
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.options import SAMPLE_ROWS


def in_precision(
    engine: Engine,
    model: JobModel,
    opened: Opened,
    kept: Sequence[bytes] = (),
    is_endless: bool = False,
) -> tuple[RowPipeline, tuple[bytes, ...]]:
    """The pipeline to run, and the choices that a journal keeps. Those `kept` hold if given."""
    if not model.narrows:
        return opened.pipeline, ()
    from edgepool.jobs.precision.settling import settle

    return settle(engine, model, opened, kept, is_endless)


def sampled_first(engine: Engine, model: JobModel, rows: Iterator[Any]) -> Iterator[Any]:
    """A stream's rows. Its first are held back until they have settled the precision."""
    models = filter(None, (model, model.second))
    if any(x.options.precision in ("int8", "auto") and x.options.calibrate is None for x in models):
        held, count = [], 0
        try:
            for row in rows:
                held.append(detached(row))
                if (count := count + row_count(row)) >= SAMPLE_ROWS:
                    break
            opened = _opened(model, held) or _opened(
                model, [x for x in held if _opened(model, [x])]
            )
            if opened:
                in_precision(engine, model, opened, (), count >= SAMPLE_ROWS)
        except Exception:
            yield from held  # If the source raises, the rows that it gave still come first.
            raise
        yield from held
        del held
    yield from rows


def _opened(model: JobModel, rows: list[Any]) -> Opened | None:
    try:
        return open_inputs(model, rows)
    except InputError:  # The stream itself gives an odd row its record.
        return None
