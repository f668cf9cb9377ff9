"""A model with its options, loaded once, in this process or on a pool."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never, Self, Unpack

from edgepool.graph import Model
from edgepool.inputs.memory import first_rows, is_whole
from edgepool.jobs.engine import Engine
from edgepool.jobs.flow import run_to_file, run_to_memory
from edgepool.jobs.local import LocalEngine
from edgepool.jobs.model import JobModel
from edgepool.jobs.narrowing import in_precision, sampled_first
from edgepool.jobs.opening import Inputs, open_inputs
from edgepool.jobs.pool_engine import PoolEngine, WarmPoolEngine
from edgepool.jobs.results import Results
from edgepool.jobs.resuming import Resumption
from edgepool.jobs.streaming import Record, chunked_records, job_records
from edgepool.ops.errors import InputError
from edgepool.options import File, JobKeywords, JobOptions
from edgepool.outputs.target import Target

if TYPE_CHECKING:
    from edgepool.pool import Pool

_CHUNKS_ON_A_POOL = 3


class Pipeline:
    """`pool` is a `Pool` or its URL. Without one, rows run in this process.

    Job options are keywords. Threads may share a pipeline.
    """

    def __init__(
        self, model: Model, pool: "Pool | File | None" = None, **options: Unpack[JobKeywords]
    ) -> None:
        chosen = JobOptions.of(**options)
        self.job_model = JobModel(model, chosen, reads_texts=True)
        self._engine = _engine(pool, chosen)
        self._again = functools.partial(type(self), model, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._engine, LocalEngine):
            raise InputError(
                "A pipeline on a pool is not pickled, as that would copy the password."
            )
        return self._again, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = "".join(
            f" {name}={x!r:.40}" for name, x in self.job_model.options.given().items()
        )
        return f"<edgepool.Pipeline {self.job_model.address or 'of a graph'}{options}>"

    def close(self) -> None:
        """Frees the model, here or in the pool. A `Pool` that it was given stays open."""
        self._engine.close()

    def __call__(
        self,
        inputs: Inputs,
        partial: bool = False,
        *,
        out: File | None = None,
        overwrite: bool = False,
        retry_failed: bool = False,
        update: bool = False,
        progress: bool = False,
        **others: Never,
    ) -> Results:
        """Runs all the rows. If some fail it raises `RowsFailed`, unless `partial` is set.

        With `out` it also writes that file, and the same call resumes after an interruption.
        """
        if others:
            raise InputError(
                f"A call takes partial, out, overwrite, retry_failed, update and progress, not "
                f"{next(iter(others))}. Give job options to Pipeline(...)."
            )
        for switch in (partial, overwrite, retry_failed, update, progress):
            if switch not in (True, False, None):
                raise InputError(f"A call's switches are True or False, not {switch!r:.80}.")
        if out is None and not (overwrite or retry_failed or update):
            return run_to_memory(self._engine, self.job_model, inputs, progress).checked(partial)
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"out must be the path of a file, not {out!r:.80}.")
        how = Resumption(overwrite, retry_failed, update or self.job_model.options.update)
        target, found = Target(Path(out).expanduser(), replaces=any(how)), list[Results]()
        run_to_file(self._engine, self.job_model, inputs, target, how, progress, found.append)
        return found[0].checked(partial)

    def stream(self, inputs: Inputs) -> Iterator[Record]:
        """Records in input order, in bounded memory. The inputs need have no end.

        A row that failed gives `{"id": ..., "error": ...}`.
        """
        engine, model, options = self._engine, self.job_model, self.job_model.options

        def run(rows: Any, first: int = 0) -> Iterator[Record]:
            opened = open_inputs(model, rows)
            pipeline, _ = in_precision(engine, model, opened)
            return job_records(engine, opened._replace(pipeline=pipeline), options, first)

        if is_whole(inputs):
            return run(inputs)
        rows: Any = inputs
        rows = first_rows(rows, options.limit)
        at_once = 1 if isinstance(self._engine, LocalEngine) else _CHUNKS_ON_A_POOL
        return chunked_records(sampled_first(engine, model, rows), run, at_once)


def _engine(pool: Any, options: JobOptions) -> Engine:
    if pool is None:
        return LocalEngine(options)
    if isinstance(pool, str | os.PathLike):
        return WarmPoolEngine(PoolEngine.at(pool), owns=True)
    if not isinstance(engine := getattr(pool, "engine", None), PoolEngine):
        raise InputError(f"pool is an edgepool.Pool, its URL or None, not {pool!r:.80}.")
    return WarmPoolEngine(engine, owns=False)
