"""Opens videos and recordings for a pipeline. Only such jobs load PyAV."""

import logging
from collections.abc import Sequence
from pathlib import Path

from edgepool.extras import needs_extra
from edgepool.inputs import listing
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.source import Source
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.state import first_state
from edgepool.ops.rows.windows import SoundWindows
from edgepool.options import JobOptions
from edgepool.recipes.media import most_children

log = logging.getLogger("edgepool")


def takes_videos(photos: PhotoSource, paths: Sequence[Path], options: JobOptions) -> bool:
    """Videos that only lie among photos are skipped, unless an option is meant for them.

    A phone keeps a clip beside many a photo, and its frames would swamp the photos' results.
    """
    if options.every or options.fps:
        return True
    if not all(map(Path.is_dir, paths)) and any(map(listing.is_video, photos.ids())):
        return True
    videos = sum(map(listing.is_video, photos.skipped()))
    if videos and photos.count and not options.detect:
        log.warning(
            "Videos among the photos are skipped: %d. Add --every 1 or --fps to run them too.",
            videos,
        )
        return False
    return videos > 0


def media_source(
    files: PhotoSource, pipeline: RowPipeline, options: JobOptions, is_submitted: bool
) -> Source:
    """A submitted job has no client to pass state on, so each of its recordings is then one row."""
    with needs_extra("video", "Reading video or sound"):
        from edgepool.inputs.media.sound import SoundCutter
        from edgepool.inputs.media.source import Cutter, MediaSource
        from edgepool.inputs.media.video import VideoCutter

    most, has_state = most_children(pipeline), bool(first_state(pipeline.graph))
    cutter: Cutter = VideoCutter(options.every, options.fps, most)
    if isinstance(pipeline.splitter, SoundWindows):
        cutter = SoundCutter(pipeline.splitter, None if is_submitted and has_state else most)
    source = MediaSource(files, cutter, options.limit, remembers=options.update)
    source.is_sequential = has_state
    return source
