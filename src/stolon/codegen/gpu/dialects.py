"""The preludes that make one C text both OpenCL C 1.2 and CUDA C++. Neither needs a header."""

from stolon.backends.gpu.target import GpuTarget

_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32;
#define KERNEL(threads) kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define HELPER static inline
#define GLOBAL global
#define RESTRICT restrict
#define BUFFER(type, raw, start) global char *raw, long start
#define AT(type, raw, start) (global type *)(raw + start)
#define LOCAL(type, name, count) local type name[count] __attribute__((aligned(16)))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define BUFFER_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define count_ones popcount
#define GROUP get_group_id(0)
#define THREAD get_local_id(0)
#define as_f32 as_float
#define as_u32 as_uint
#define as_f64 as_double
#define as_u64 as_ulong
HELPER f32 widen_f16(u16 bits) { return vload_half(0, (const half *)&bits); }
HELPER u16 narrow_f16(f32 x) { u16 bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
"""

_OPENCL_FLOAT64 = """\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
"""

# Told that two blocks on a multiprocessor are enough, the assembler does not spill to make room for four.
_CUDA = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 2)
#define HELPER static __device__ __forceinline__
#define GLOBAL
#define RESTRICT __restrict__
#define BUFFER(type, raw, start) type *raw
#define AT(type, raw, start) raw
#define LOCAL(type, name, count) __shared__ __align__(16) type name[count]
#define BARRIER() __syncthreads()
#define BUFFER_BARRIER() __syncthreads()
#define count_ones __popcll
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define as_f32 __uint_as_float
#define as_u32 __float_as_uint
#define as_f64(bits) __longlong_as_double((i64)(bits))
#define as_u64(x) (u64)__double_as_longlong(x)
HELPER f32 widen_f16(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
HELPER u16 narrow_f16(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
"""


def prelude(target: GpuTarget) -> str:
    if target.dialect == "cuda":
        return _CUDA
    return _OPENCL + (_OPENCL_FLOAT64 if target.has_float64 else "")
