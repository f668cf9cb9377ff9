"""Work on each row before and after the graph. Importing this lets every step be unpacked."""

from edgepool.ops.rows import Enter, Leave
from edgepool.ops.steps.decode import Decode
from edgepool.ops.steps.top_k import BestClasses

__all__ = ["BestClasses", "Decode", "Enter", "Leave"]
