"""The times that a user may set in the environment."""

import math
import os

from edgepool.ops.errors import InputError

TIMEOUT = "EDGEPOOL_OPENCL_TIMEOUT"
TUNING = "EDGEPOOL_OPENCL_TUNING"


def seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(f"{variable} is {text!r}. Set it to a number of seconds, or unset it.")
    return value
