"""A plugin for the emulated suite: its kernels are cross-compiled by this machine's own Python.

Numba takes ten times as long under emulation, and gives the same code.
"""

import os
import sys

sys.executable = os.environ["NATIVE_PYTHON"]
