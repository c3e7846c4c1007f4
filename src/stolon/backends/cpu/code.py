"""Loads object code into this process."""

import itertools
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm


class Code:
    """`code[name]` is a function's address, which is valid for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        library = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            library.add_object_img(image)
        for name in names:
            library.export_symbol(name)
        jit, serial = _linker()
        self._linked = library.link(jit, f"stolon{next(serial)}")

    def __getitem__(self, name: str) -> int:
        return int(self._linked[name])


@cache
def _linker() -> tuple[llvm.LLJIT, "itertools.count[int]"]:
    """One for the process. It reports a symbol that it cannot resolve, where LLVM's older loader crashes."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True), itertools.count()
