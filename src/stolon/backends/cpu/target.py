"""The processor that code is made for."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from stolon.core.dtypes import DType
from stolon.core.errors import InputError
from stolon.system.cores import arm_features

_V2 = "sse2 sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"

# These take dot products of bfloat16 pairs as often as float32 multiply-adds, which doubles the products.
# Intel's and Apple's cores have the instruction too, but do less with it than in float32.
_GAIN_FROM_BF16 = ("znver4", "znver5", *(f"neoverse-{core}" for core in ("v1", "v2", "v3", "n2", "n3")))

# name -> (architecture, LLVM's name, features), the most capable first
LEVELS = {
    "x86-64-v4": ("x86_64", "x86-64-v4", _V4),
    "x86-64-v3": ("x86_64", "x86-64-v3", _V3),
    "x86-64-v2": ("x86_64", "x86-64-v2", _V2),
    "armv8.6-a": ("aarch64", "generic", "neon dotprod i8mm"),
    "armv8.4-a": ("aarch64", "generic", "neon dotprod"),
    "armv8-a": ("aarch64", "generic", "neon"),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: tuple[str, ...]  # with LLVM's + or - before each
    allows_bf16: bool = False  # matmuls may round their factors to bfloat16

    def at_precision(self, precision: str) -> "Target":
        """It stays the same, and so shares its programs, unless the processor gains from `precision`."""
        gains = self.cpu in _GAIN_FROM_BF16 and (self.has("avx512bf16") or self.has("bf16"))
        return replace(self, allows_bf16=precision == "bf16" and gains)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def system(self) -> str:
        return next((name for name in ("windows", "darwin") if name in self.triple), "linux")

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector."""
        return self.vector_bytes // 4

    def lanes_for(self, dtype: DType) -> int:
        """Smaller types are computed on in 32 bits."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def cache_bytes(self) -> int:
        """A core's L2 cache, as its kind usually has it. Code may be compiled for another machine."""
        return 1 << 20 if self.registers == 32 else 512 << 10


@cache
def host_target() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if "windows" in triple:  # its calling convention in ELF, since COFF's tables need a linked image
        triple += "-elf"
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, tuple(f"+{name}" for name in arm_features()))
    return Target(triple, cpu, tuple(llvm.get_host_cpu_features().flatten().split(",")))


def named_target(name: str) -> Target:
    """A level of an instruction set, on the host's operating system."""
    if name not in LEVELS:
        raise InputError(f"unknown target {name!r}; the targets are {', '.join(LEVELS)}")
    architecture, cpu, features = LEVELS[name]
    system = host_target().triple.partition("-")[2]
    return Target(f"{architecture}-{system}", cpu, tuple(f"+{feature}" for feature in features.split()))


def runnable_targets(precision: str = "exact") -> list[Target]:
    """Those whose code this machine can run, the best first."""
    host = host_target().at_precision(precision)
    levels = map(named_target, LEVELS)
    return [host, *(t for t in levels if t.is_x86 == host.is_x86 and set(t.features) <= set(host.features))]
