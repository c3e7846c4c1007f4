"""From LLVM text to object code or assembly."""

from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import LlvmDefinition


def object_code(units: Sequence[LlvmDefinition], target: Target) -> bytes:
    return bytes(_machine(target).emit_object(_optimised(units, target)))


def assembly(units: Sequence[LlvmDefinition], target: Target) -> str:
    return str(_machine(target).emit_assembly(_optimised(units, target)))


def _optimised(units: Sequence[LlvmDefinition], target: Target) -> llvm.ModuleRef:
    machine = _machine(target)
    defined = {unit.name for unit in units}
    declared = {
        name: text for unit in units for name, text in unit.declarations.items() if name not in defined
    }
    header = [f'target triple = "{target.triple}"', f'target datalayout = "{machine.target_data}"']
    text = "\n".join([*header, *declared.values(), *(unit.text for unit in units)])
    module = llvm.parse_assembly(text, llvm.create_context())
    # Kernels arrive vectorised and unrolled as they should be; LLVM would only add compile time.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    llvm.newpassmanagers.NewPassManager._dispose(manager)  # llvmlite's own `close` finds an empty one first
    manager.detach()
    return module


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(
        target.cpu, ",".join(target.features), opt=2, reloc="pic", codemodel="small"
    )
