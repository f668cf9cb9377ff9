"""Work on each row before and after the graph. Importing this lets every step be unpacked."""

from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.frames import VideoFrames
from edgepool.ops.rows.full_size import AtFullSize
from edgepool.ops.rows.masks import FindClasses
from edgepool.ops.rows.objects import FindObjects
from edgepool.ops.rows.row_axis import Enter, Leave
from edgepool.ops.rows.top_k import BestClasses
from edgepool.ops.rows.windows import SoundWindows

__all__ = [
    "AtFullSize",
    "BestClasses",
    "Decode",
    "Enter",
    "FindClasses",
    "FindObjects",
    "Leave",
    "SoundWindows",
    "VideoFrames",
]
