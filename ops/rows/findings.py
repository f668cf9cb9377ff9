"""The columns of a job that finds things in photos: objects, or a segmentation's classes."""

from typing import Literal

Finds = Literal["objects", "classes"]

USUAL_OBJECTS = 4
"""About how many objects a photo has, for sizing tasks."""

FOUND = "_found"
"""For each record, float32 with a line for each finding, best first. An object's line is its
class, score, left, top, right and bottom. A class's is its index and its share of the pixels."""

SIZE = "_size"
"""The upright photo's width and height."""

THEN = "_then"
"""For each record, a second model's columns by name, each with an entry for each object."""

DRAWN, MASK = "_drawn", "_mask"
"""A JPEG and a PNG for each record. They become files, and are no part of the results."""
