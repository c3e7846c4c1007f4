"""The errors that Stolon raises. Each says where, what was expected, and what came."""


class StolonError(Exception):
    """The base of every error that Stolon raises."""


class ModelError(StolonError):
    """The model is unreadable, invalid, unsupported or past a stated limit."""


class InputError(StolonError, ValueError):
    """A feed or an option is missing or wrong, or an index is out of range."""


class Timeout(StolonError, TimeoutError):
    """A run took longer than it was allowed."""


class DeviceError(StolonError):
    """A device is absent or has failed."""
