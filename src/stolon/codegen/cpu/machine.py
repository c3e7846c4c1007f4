"""From LLVM text to object code or assembly. Any number of threads may do that at once.

llvmlite's classes take one lock around every call into LLVM. Here each translation has a context and a target
machine of its own, which is all that LLVM asks for, and so it calls llvmlite's C functions directly.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, byref, c_char_p, c_void_p, cast, string_at
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import LlvmDefinition
from stolon.system.interrupts import deferred

# Only these let go of the GIL. Getting it back from a busy thread takes longer than any of the others does.
_SLOW_CALLS = ("RunNewFunctionPassManager", "TargetMachineEmitToMemory")
# A register tile has nothing to hoist or to merge. These give it the loops that the whole pipeline would.
_TILE_PASSES = ("SROA", "SimplifyCFG", "InstCombine", "LoopRotate", "SimplifyCFG")
# llvmlite gives each pass builder 1.5 KiB of `PassInstrumentationCallbacks`, and never frees them. This is
# the word of a builder that points to them, as `PassBuilder::getPassInstrumentationCallbacks` reads it.
# Freeing another would corrupt the heap, so a build that is not listed is left to leak.
_LEAKED_WORDS = {
    ("0.50.0", "wheel", "x86_64-unknown-linux-gnu"): 12,
    ("0.50.0", "wheel", "aarch64-unknown-linux-gnu"): 24,
    ("0.50.0", "wheel", "x86_64-pc-windows-msvc"): 24,
}
_LEAKED_WORD = _LEAKED_WORDS.get((llvmlite.__version__, llvm.package_format, llvm.get_process_triple()))


def object_code(units: Sequence[LlvmDefinition], target: Target) -> bytes:
    return _translate(units, target, to_object=True)


def assembly(units: Sequence[LlvmDefinition], target: Target) -> str:
    return _translate(units, target, to_object=False).decode()


def cost(unit: LlvmDefinition) -> int:
    """Of translating it, in lines of a tile."""
    return unit.text.count("\n") * (1 if unit.is_tile else 3)


@deferred()
def _translate(units: Sequence[LlvmDefinition], target: Target, *, to_object: bool) -> bytes:
    family, header = _prepare(target)
    defined = {unit.name for unit in units}
    declared = {
        name: text for unit in units for name, text in unit.declarations.items() if name not in defined
    }
    text = "\n".join([header, *declared.values(), *(unit.text for unit in units)])
    processor = target.triple.encode(), target.cpu.encode(), ",".join(target.features).encode()
    # The loader on Windows may put code and constants more than 2 GiB apart, and would not say so.
    addressing = (b"static", b"large") if target.system == "windows" else (b"pic", b"small")
    with ExitStack() as owned:
        machine = _call("CreateTargetMachine", family, *processor, 2, *addressing, 0, 0, b"")
        owned.callback(_call, "DisposeTargetMachine", machine)
        owned.callback(_call, "ContextDispose", context := _call("ContextCreate"))
        module = _checked("ParseAssembly", context, text.encode())
        owned.callback(_call, "DisposeModule", module)
        for unit in units:
            _optimise(_call("GetNamedFunction", module, unit.name.encode()), machine, unit.is_tile)
        code = _checked("TargetMachineEmitToMemory", machine, module, to_object)
        owned.callback(_call, "DisposeMemoryBuffer", code)
        return string_at(_call("GetBufferStart", code), _call("GetBufferSize", code))


def _optimise(function: object, machine: object, is_tile: bool) -> None:
    """Kernels arrive vectorised and unrolled, and nothing is inlined. So they need only be simplified."""
    with ExitStack() as owned:
        tuning = _call("CreatePipelineTuningOptions")
        owned.callback(_call, "DisposePipelineTuningOptions", tuning)
        _call("PTOSetLoopUnrolling", tuning, False)
        builder = _call("CreatePassBuilder", machine, tuning)  # a run leaves it with dangling callbacks
        if _LEAKED_WORD is not None:  # `DisposeString` is llvmlite's own `free`
            owned.callback(_call, "DisposeString", c_char_p(cast(builder, POINTER(c_void_p))[_LEAKED_WORD]))
        owned.callback(_call, "DisposePassBuilder", builder)
        if is_tile:
            passes = _call("CreateNewFunctionPassManager")
            for name in _TILE_PASSES:
                _call(f"function_Add{name}Pass", passes)
        else:
            passes = _call("buildFunctionSimplificationPipeline", builder, 1)
        owned.callback(_call, "DisposeNewFunctionPassManger", passes)
        _call("RunNewFunctionPassManager", passes, function, builder)


@cache
def _prepare(target: Target) -> tuple[llvm.Target, str]:
    """LLVM's back end for a target, and the first lines of a module."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    layout = family.create_target_machine(target.cpu).target_data
    return family, f'target triple = "{target.triple}"\ntarget datalayout = "{layout}"'


def _checked(name: str, *arguments: object) -> Any:
    if not (result := _call(name, *arguments, byref(error := c_char_p()))):
        raise RuntimeError(f"LLVM's {name} failed: {(error.value or b'').decode()}")
    return result


def _call(name: str, *arguments: object) -> Any:
    return _unlocked(name)(*arguments)


@cache
def _unlocked(name: str) -> Callable[..., Any]:
    locked = getattr(llvm.ffi.lib, symbol := f"LLVMPY_{name}")
    prototype = CFUNCTYPE if name in _SLOW_CALLS else PYFUNCTYPE
    return prototype(locked.restype, *(locked.argtypes or ()))((symbol, llvm.ffi.lib))
