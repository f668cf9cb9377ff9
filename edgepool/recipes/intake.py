"""How one kind of input enters a model."""

from collections.abc import Mapping

from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import RowStep


@immutable
class Intake:
    """`row` is one row as the graph gets it, after `steps`. For text, `longest_row` is another.

    `revisions` name the ways in which the results differ from those that 0.1.0 gave for the same
    files and options, so that rows which it saved are not resumed.
    """

    graph: FrozenGraph
    row: Mapping[str, TensorInfo]
    steps: tuple[RowStep, ...] = ()
    longest_row: Mapping[str, TensorInfo] | None = None
    revisions: tuple[str, ...] = ()


def for_tensors(
    graph: FrozenGraph,
    row: Mapping[str, TensorInfo],
    longest_row: Mapping[str, TensorInfo] | None = None,
) -> Intake:
    """For rows that are tensors already. A quantised model then takes and gives real values."""
    graph = with_real_values(graph, {name: info.dtype for name, info in row.items()})
    return Intake(graph, row, longest_row=longest_row)
