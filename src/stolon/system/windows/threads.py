"""Windows threads."""

from stolon.system.windows.api import KERNEL32, attempt, call, obtain

LIBRARY = KERNEL32
_INFINITE = 0xFFFFFFFF


def start(function: int, argument: int) -> int:
    return obtain("CreateThread", None, 0, function, argument, 0, None)


def join(thread: int) -> None:
    attempt("WaitForSingleObject", thread, _INFINITE)
    call("CloseHandle", thread)


def init_condition(condition: int, mutex: int) -> None:
    attempt("InitializeSRWLock", mutex)
    attempt("InitializeConditionVariable", condition)
