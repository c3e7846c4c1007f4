"""Exact products of 8-bit integers, several to each 32-bit word.

With VNNI one instruction sums four products of an unsigned and a signed byte. Any other pair is
widened to 16 bits and summed two at a time: the older instruction for bytes saturates.
"""

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.values import Function, Reg, fma
from stolon.core.dtypes import I8, I16, I32, U8, DType


def factors_per_word(left: DType, right: DType, target: Target) -> int:
    if left.itemsize > 1:
        return 1
    return 4 if (left, right) == (U8, I8) and _has_vnni(target) else 2


def multiply_add(a: Reg, b: Reg, total: Reg, factors: int) -> Reg:
    if factors == 1:
        return fma(a, b, total)
    f, bits = a.function, a.lanes * 32
    if _has_vnni(f):
        name, part = ("vpdpbusd", I8) if factors == 4 else ("vpdpwssd", I16)
        return f.call(f"llvm.x86.avx512.{name}.{bits}", [total, a.view(part), b.view(part)], I32, a.lanes)
    if f.has("sse2"):
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return total + f.call(f"llvm.x86.{name}", [a.view(I16), b.view(I16)], I32, a.lanes)
    products = a.view(I16).to(I32) * b.view(I16).to(I32)
    return total + products.shuffle(range(0, 2 * a.lanes, 2)) + products.shuffle(range(1, 2 * a.lanes, 2))


def _has_vnni(target: Target | Function) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and not target.has("avx512bw"))
