"""What edgepool raises. A message names the file or node, the cause, and what to do next."""


class Error(Exception):
    """The base of every error that edgepool raises on purpose."""


class Refused(Error):
    """The work was turned down before it started."""


class ModelError(Refused):
    """The model cannot be read, or contradicts itself."""


class InputError(Refused):
    """The inputs or options do not suit the model."""


class ShapeError(Refused):
    """A layer cannot take the shapes or types that reach it."""


class Unsupported(Refused):
    """No allowed backend runs a node, or a backend is not on this machine."""


class BindingError(Error):
    """A buffer does not fit the workload that it was offered to."""


class RowError(Error):
    """The values in a row cannot be computed on, such as an index past the end of a table."""


class Overflow(RowError):
    """A value outgrew float16. The executor then computes its row again in float32."""


class DeviceError(Error):
    """A device cannot build a kernel, answers wrongly, is out of memory or hangs."""


class BuildError(DeviceError):
    """A driver cannot build one kernel. Another variant of the op may still build."""
