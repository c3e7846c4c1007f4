"""The errors that Stolon raises. Each says where, what was expected, and what came."""


class StolonError(Exception):
    """The base of every error that Stolon raises."""

    report = ""  # what the runtime was doing, if a run failed


class ModelError(StolonError):
    """The model is unreadable, invalid, unsupported or past a stated limit."""


class InputError(StolonError, ValueError):
    """A feed or an option is missing or wrong, or an index is out of range."""


class MemoryLimitError(StolonError):
    """There is not enough memory. `needed_bytes` would be."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class Timeout(StolonError, TimeoutError):
    """A run or a source of data took longer than it was allowed."""


class DeviceError(StolonError):
    """A device is absent or has failed."""


class WorkerError(StolonError):
    """A stage's worker has died, hangs or is cut off."""
