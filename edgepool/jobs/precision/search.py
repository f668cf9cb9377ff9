"""Finds the scheme for a graph: the one asked for, or the fastest that keeps its answers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgepool.jobs.precision.measures import Measure, Verdict
from edgepool.jobs.precision.trials import Machine, TrialGraph
from edgepool.jobs.precision.trimming import nodes_besides, shared_out, trimmed
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.guarding import with_limits
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.quantiser.rounding import weight_bits
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.quantiser.statistics import gathered, observing
from edgepool.ops.quantiser.structure import Structure, runs
from edgepool.ops.rows.batch import Batch

_LEAST_SPEED_UP, _LEAST_LOSS = 1.05, 0.05
_MOST_ATTEMPTS, _AIM, _MARGIN = 4, 0.9, 0.8
"""A mix that is picked for passing on the judging rows flatters itself, so it needs a margin."""

_LEAST_SHARE = 0.1
"""A mix with less of the multiplications in 8 bits is not worth a trial."""


class Decision(NamedTuple):
    report: PrecisionReport
    scheme: Scheme = Scheme()


class _Candidate(NamedTuple):
    scheme: Scheme
    verdict: Verdict
    trial: TrialGraph


class Search:
    """The first rows set the scales and show which layers are sensitive. The others judge."""

    def __init__(
        self,
        asked: str,
        graph: FrozenGraph,
        found: Structure,
        measure: Measure,
        machine: Machine,
        rows: Batch,
    ) -> None:
        self._asked, self._graph, self._structure = asked, graph, found
        self._measure, self._machine = measure, machine
        share = {"float16": 0, "int8": 2 / 3, "auto": 1 / 3}[asked]
        self._exact = machine.open(graph, rows)
        count = math.ceil(len(rows) * share) if found.convolutions or asked == "auto" else 0
        count = min(count, max(len(rows) - 1, 1))
        self._calibrating = rows.part(0, count)
        self._judging, self._answers = self._answered(rows.part(count, len(rows)))

    def float16(self) -> Decision:
        return self._choice(Scheme(float16=True))

    def int8(self) -> Decision:
        if not (calibration := self._calibration()):
            raise InputError("No row of the sample gives finite values to set int8's scales by.")
        return self._choice(calibration.scheme(self._structure.work))

    def fastest(self) -> Decision:
        if len(self._judging) < len(self._calibrating) or not (calibration := self._calibration()):
            return self._float32("Too few rows of the sample could be measured.")
        mixes = self._int8_mixes(calibration) if self._structure.work else []
        candidates = list(mixes)
        if self._machine.has_float16:
            candidates.append(half := self._float16_mix())
            kept = half.scheme.float32_nodes
            passing = [mix.scheme for mix in mixes if mix.verdict.strain <= 1]
            candidates += [
                self._tried(replace(x, float16=True, float32_nodes=kept)) for x in passing
            ]
        good = [(self._speed_up(x), x) for x in candidates if x.verdict.strain <= 1]
        speed, best = max(good, key=lambda timed: timed[0], default=(0, None))
        if best is None or speed < _LEAST_SPEED_UP:
            return self._float32(
                f"Nothing that is faster on {self._machine.name} keeps the answers."
            )
        return self._choice(best.scheme, best.verdict)

    def _answered(self, rows: Batch) -> tuple[Batch, Batch]:
        """The rows for which float32 gives finite outputs, and those outputs."""
        done = self._exact.run(rows)
        done = done.only(np.flatnonzero(self._are_finite(done)))
        return rows.only(np.searchsorted(rows.rows, done.rows)), done

    def _are_finite(self, done: Batch) -> list[bool]:
        names = [port.name for port in self._graph.outputs]
        rows = range(len(done))
        return [all(np.isfinite(done.columns[x][row]).all() for x in names) for row in rows]

    def _calibration(self) -> Calibration | None:
        return calibrated(self._graph, self._structure, self._machine, self._calibrating)

    def _tried(self, scheme: Scheme, on: tuple[Batch, Batch] | None = None) -> _Candidate:
        rows, answers = on or (self._judging, self._answers)
        trial = self._machine.open(narrowed_graph(self._graph, scheme), rows)
        done = trial.run(rows)
        if done.failures or not all(self._are_finite(done)):
            return _Candidate(scheme, Verdict("finite results", 0, math.inf), trial)
        return _Candidate(scheme, self._measure(answers, done), trial)

    def _speed_up(self, candidate: _Candidate) -> float:
        return self._machine.speed_up(self._exact, candidate.trial, self._judging)

    def _int8_mixes(self, calibration: Calibration) -> list[_Candidate]:
        """All products, all but those that are faster in float, and fewer if neither will do."""

        def scheme(products: Collection[str]) -> Scheme:
            return with_limits(calibration, calibration.scheme(products), self._calibrating.columns)

        work = self._structure.work
        mixes = [self._tried(scheme(work))]
        losses = self._machine.losses(self._exact, mixes[0].trial, self._judging)
        kept = [id for id in work if id not in losses]
        if kept and sum(losses.get(id, 0) for id in work) >= _LEAST_LOSS:
            mixes.append(self._tried(scheme(kept)))
        if all(mix.verdict.strain > 1 for mix in mixes):
            widest = mixes[-1].scheme
            noises = calibration.noises(widest)
            mixes.append(self._trimmed(mixes[-1], widest.products, scheme, noises))
        return mixes

    def _float16_mix(self) -> _Candidate:
        def scheme(products: Collection[str]) -> Scheme:
            others = nodes_besides(self._graph, self._structure, products)
            return Scheme(float16=True, float32_nodes=others)

        whole = self._tried(scheme(products := tuple(self._structure.work)))
        if whole.verdict.strain <= 1 or len(products) < 2:
            return whole
        return self._trimmed(whole, products, scheme, {})

    def _trimmed(
        self,
        whole: _Candidate,
        products: Sequence[str],
        scheme: Callable[[Collection[str]], Scheme],
        noises: Mapping[str, float],
    ) -> _Candidate:
        """Gives back to float32 the products that do the most harm for the time that they save.

        Runs of neighbouring products are tried alone, and `noises` share out each run's error.
        """
        if self._speed_up(whole) < _LEAST_SPEED_UP:
            return whole
        rows = self._answered(self._calibrating.part(0, max(len(self._calibrating) // 2, 3)))
        work, harm, candidate = self._structure.work, dict[str, float](), whole
        for run in runs(products, min(len(self._judging) // 5, 12)):
            strain = self._tried(scheme(run), rows).verdict.strain if rows[0] else 1
            harm |= shared_out(min(strain, 100) ** 2 + 1e-9, run, noises)
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            excess = min(candidate.verdict.strain, 10) / _MARGIN / _AIM**attempt
            products = trimmed(self._structure, harm, products, excess**-2)
            if sum(work[id] for id in products) < _LEAST_SHARE * sum(work.values()):
                break
            if (candidate := self._tried(scheme(products))).verdict.strain <= _MARGIN:
                break
        return candidate

    def _choice(self, scheme: Scheme, verdict: Verdict | None = None) -> Decision:
        report = described(self._asked, scheme, self._structure)
        if scheme.grids:
            report = replace(report, calibration_rows=len(self._calibrating))
        if not len(self._judging):
            return Decision(replace(report, note="No row was left to measure it on."), scheme)
        measure, agreement, strain = verdict or self._tried(scheme).verdict
        note = "Its errors are larger than --precision auto accepts." if strain > 1 else ""
        measured = replace(report, measure=measure, agreement=round(float(agreement), 6), note=note)
        return Decision(
            replace(measured, rows=len(self._judging), is_kept=bool(strain <= 1)), scheme
        )

    def _float32(self, why: str) -> Decision:
        return Decision(PrecisionReport(self._asked, products=len(self._structure.work), note=why))


def calibrated(
    graph: FrozenGraph, found: Structure, machine: Machine, rows: Batch
) -> Calibration | None:
    """None if no row gives finite values."""
    statistics = {}
    if found.convolutions:
        done = machine.open(observer := observing(graph, found), rows).run(rows)
        columns = {port.name: done.columns[port.name] for port in observer.outputs if len(done)}
        if not (columns and (statistics := gathered(columns))):
            return None
    return Calibration(graph, found, statistics, weight_bits(machine.kinds))


def described(asked: str, scheme: Scheme, found: Structure) -> PrecisionReport:
    kinds = ["int8"] * bool(scheme.products) + ["float16"] * scheme.float16
    wide = found.work.keys() & set(scheme.float32_nodes) - set(scheme.products)
    return PrecisionReport(
        asked,
        "+".join(kinds) or "float32",
        len(scheme.products),
        len(found.work),
        float32_products=len(wide),
    )
