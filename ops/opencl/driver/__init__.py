"""Devices, memory, queues and built programs: the only code that calls PyOpenCL."""

import os

# PyOpenCL reads this when it is imported. Its own cache would repeat ours, and its lock file
# outlives a power cut, after which every build waits for a minute and fails.
os.environ["PYOPENCL_NO_CACHE"] = "1"
