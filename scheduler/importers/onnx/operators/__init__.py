"""ONNX's operators as layers. One that is not here is expanded from its function body."""

from edgepool.scheduler.importers.onnx.operators import (  # noqa: F401
    arithmetic,
    control,
    encoders,
    estimators,
    images,
    microsoft,
    movement,
    networks,
    nonstandard,
    quantised,
    recurrent,
    sequences,
    transformers,
    trees,
)
