"""TFLite's operators as layers.

One that only moves elements works on them as they are stored. Any other works on real values, and
a pass keeps it in 8 bits where its tensors are.
"""

from edgepool.scheduler.importers.tflite.operators import (  # noqa: F401
    arithmetic,
    control,
    detection,
    movement,
    networks,
    recurrent,
)
