"""Loads object code into this process."""

import ctypes
import itertools
import mmap
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm


class Code:
    """`code[name]` is a function's address, which is valid for as long as this object lives.

    `others` are functions that were linked elsewhere.
    """

    def __init__(
        self, objects: Iterable[bytes], names: Iterable[str], others: Mapping[str, int] = {}
    ) -> None:
        self._others = others
        library = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            library.add_object_img(image)
        for name in names:
            library.export_symbol(name)
        jit, serial = _linker()
        self._linked = library.link(jit, f"stolon{next(serial)}")
        _page_out_linker()

    def __getitem__(self, name: str) -> int:
        return self._others.get(name) or int(self._linked[name])


@cache
def _linker() -> tuple[llvm.LLJIT, "itertools.count[int]"]:
    """One for the process. It reports a symbol that it cannot resolve, where LLVM's older loader crashes."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True), itertools.count()


def _page_out_linker() -> None:
    """Loading and linking make some 25 MiB of LLVM's own code resident, and no run needs any of it.

    Code is never written, so its pages simply come back from the file if LLVM is used again.
    """
    for start, end in _linker_code():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _linker_code() -> list[list[int]]:
    maps = Path("/proc/self/maps")
    mappings = (line.split() for line in maps.read_bytes().splitlines()) if maps.exists() else ()
    return [
        [int(address, 16) for address in span.split(b"-")]
        for span, access, *_, file in mappings
        if access == b"r-xp" and file.endswith(b"/libllvmlite.so")
    ]
