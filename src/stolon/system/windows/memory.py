"""Virtual memory on Windows."""

from ctypes import c_uint32, sizeof
from msvcrt import get_osfhandle

from stolon.system.windows.api import attempt, call, obtain

_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
_PAGE_READONLY, _PAGE_READWRITE, _FILE_MAP_READ = 2, 4, 4
_THIS_PROCESS = -1


def map_fresh(size: int) -> int:
    return obtain("VirtualAlloc", None, size, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)


def unmap_fresh(address: int, size: int) -> None:
    call("VirtualFree", address, 0, _MEM_RELEASE)


def map_file(descriptor: int, size: int) -> int:
    section = obtain("CreateFileMappingW", get_osfhandle(descriptor), None, _PAGE_READONLY, 0, 0, None)
    try:
        return obtain("MapViewOfFile", section, _FILE_MAP_READ, 0, 0, size)
    finally:
        call("CloseHandle", section)  # the view keeps it


def unmap_file(address: int, size: int) -> None:
    call("UnmapViewOfFile", address)


def prefer_huge_pages(address: int, size: int, are_wanted: bool) -> None:
    """They take a privilege that users lack."""


def discard(address: int, size: int) -> None:
    call("VirtualFree", address, size, _MEM_DECOMMIT)
    obtain("VirtualAlloc", address, size, _MEM_COMMIT, _PAGE_READWRITE)


def page_out(address: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set, and reports a failure."""
    attempt("VirtualUnlock", address, size)


def trim_heap() -> None:
    """The heap gives large blocks back as they are freed."""


def code_of(library: str) -> list[tuple[int, int]]:
    """All of it, since its data survives `page_out` too."""
    module, about = obtain("GetModuleHandleW", f"{library}.dll"), (c_uint32 * 6)()  # a `MODULEINFO`
    call("K32GetModuleInformation", _THIS_PROCESS, module, about, sizeof(about))
    return [(module, about[2])]
