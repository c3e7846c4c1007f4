"""Loads object code into this process."""

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import llvmlite.binding as llvm

from stolon.backends.cpu.target import host_target
from stolon.system.calls import imports_of
from stolon.system.pages import page_out_code

LIBRARIES_PER_LINKER = 16  # it keeps some KiB of each that it ever linked, so it is replaced now and then
_serials = itertools.count()
# A library is unlinked when the next is linked. A finaliser could be cut short by Ctrl-C or a fork, with
# llvmlite's lock held.
_libraries: dict["weakref.ref[LinkedCode]", tuple[llvm.ResourceTracker, llvm.LLJIT]] = {}


class LinkedCode:
    """`code[name]` is a function's address, which is valid for as long as this object lives.

    `others` are functions that were linked elsewhere.
    """

    def __init__(
        self, objects: Sequence[bytes], names: Iterable[str], others: Mapping[str, int] = {}
    ) -> None:
        self._others = others
        _unlink_the_unused()
        library = llvm.JITLibraryBuilder()
        if (imports := imports_of(objects)) is None:
            library.add_current_process()
        for name, address in (imports or {}).items():
            library.import_symbol(name, address)
        for image in objects:
            library.add_object_img(image)
        for name in names:
            library.export_symbol(name)
        serial = next(_serials)
        jit = _linker(serial // LIBRARIES_PER_LINKER)
        self._linked = library.link(jit, f"stolon{serial}")
        _libraries[weakref.ref(self)] = self._linked, jit
        page_out_code("llvmlite")  # linking makes some 25 MiB of it resident, and no run needs any

    def __getitem__(self, name: str) -> int:
        return self._others.get(name) or int(self._linked[name])


@lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    """JITLink reports a symbol that it cannot resolve. llvmlite has only the older loader on Windows."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=host_target().system != "windows")


def _unlink_the_unused() -> None:
    for owner in list(_libraries):
        if owner() is None and (unused := _libraries.pop(owner, None)):
            library, _outlives_it = unused
            library.close()
