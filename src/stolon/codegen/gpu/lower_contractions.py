"""Lowers dot, convolution, pooling and attention. Each is deferred, to take in the work that follows it."""

import math
from functools import partial

from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Apply, Literal
from stolon.codegen.formats import choose_format, packed_tables
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.formats.transposed_blocks import TransposedBlocks
from stolon.codegen.gpu.attention.few_queries import Parts
from stolon.codegen.gpu.attention.forward import attention as attention_kernel
from stolon.codegen.gpu.attention.paged import append_to_pages, paged_attention
from stolon.codegen.gpu.attention.softmax import score_operand
from stolon.codegen.gpu.matmul.blas import blas_matmul
from stolon.codegen.gpu.matmul.matmul import matmul
from stolon.codegen.gpu.matmul.matrices import (
    PANEL,
    BlockColumns,
    PackedColumns,
    Patches,
    Strided,
    TileSource,
)
from stolon.codegen.gpu.stencil import stencil
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.backend import Rule
from stolon.codegen.schedule.contractions import (
    Attention,
    Stencil,
    as_rows,
    channels_first,
    dot_shape,
    gradient_places,
    is_depthwise,
    is_one_pixel,
    stepped,
    stored_by_pixel,
    transposed,
    weights_by_tap,
    windowed_shape,
    with_fewest_batches,
)
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Shape, ceil_div, product
from stolon.core.dtypes import BOOL, F32, I8, I32, U8, DType, is_half
from stolon.ir.primitives.contractions import Steps
from stolon.ir.window import Window


def rules(target: GpuTarget) -> dict[str, Rule]:
    return {
        "dot": partial(dot, target=target),
        "packed_dot": packed_dot,
        "conv": partial(conv, target=target),
        "pool": pool,
        "attention": attention,
        "append_to_pages": append_to_pages,
        "paged_attention": paged_attention,
        "attention_gradient": partial(attention_gradient, target=target),
    }


def dot(schedule: Schedule, a: Lazy, b: Lazy, *, target: GpuTarget) -> Lazy:
    shape, dtype = dot_shape(a, b), _sum_dtype(a)
    a, b = (schedule.store(x if target.has_blas else _unwidened(x)) for x in (a, b))
    a, fewest = with_fewest_batches(schedule, a, b)
    b = fewest if len(fewest.shape) == len(a.shape) else b
    if target.has_blas and (result := blas_matmul(schedule, a, b)):
        return Lazy.dense(result, shape)
    batch = a.shape[:-2]
    right = _columns(a.dtype, b, batch, target)
    if isinstance(right, PackedColumns):
        schedule.packed_tables += packed_tables(right.format, b, right.packed, PANEL)
    write = partial(matmul, batch=batch, left=Strided(a), right=right, grouped=False)
    return schedule.defer("dot", write, dtype, shape)


def packed_dot(
    schedule: Schedule,
    x: Lazy,
    levels: Lazy,
    scales: Lazy,
    zeros: Lazy,
    *,
    bits: int,
    may_round: bool,
    transposed_to: int = 0,
) -> Lazy:
    """The rows stay float32, whatever the model allows."""
    format = (TransposedBlocks if transposed_to else BlockFormat).of(levels, zeros, bits, PANEL)
    columns = transposed_to or levels.shape[0]
    right = BlockColumns(format, format.packed(levels, scales, zeros), columns, x.shape[-1])
    schedule.packed_tables += format.tables(right.packed, levels, scales, zeros)
    write = partial(matmul, batch=(), left=Strided(as_rows(schedule, x)), right=right, grouped=False)
    return schedule.defer("dot", write, F32, (*x.shape[:-1], columns))


def conv(
    schedule: Schedule, x: Lazy, weights: Lazy, *, window: Window, groups: int, target: GpuTarget
) -> Lazy:
    filters, depth, taps = weights.shape[0], weights.shape[1], math.prod(window.sizes)
    shape, dtype = windowed_shape(x, filters, window), _sum_dtype(x)
    by_tap = weights_by_tap(schedule, weights, groups)
    if is_depthwise(weights, groups):
        work = Stencil.depthwise(schedule, _unwidened(x), window, by_tap)
        return work.deferred(schedule, partial(stencil, work=work), dtype)

    is_plain = is_one_pixel(window)
    suits_blas = target.has_blas and is_plain and groups == 1
    x = schedule.store(x if suits_blas else _unwidened(x))
    x = schedule.reshape(x, (x.shape[0], groups, depth, *x.shape[2:]))
    data = x.transpose([1, 0, *range(3, len(x.shape)), 2])
    flat = data.reshape((groups, product(shape[:-1]), depth)) if is_plain else None
    matrix = schedule.store(schedule.reshape(by_tap, (groups, taps * depth, filters // groups)))
    if suits_blas and flat and (result := blas_matmul(schedule, flat, matrix)):
        return channels_first(Lazy.dense(result, shape))
    left = Strided(flat) if flat else Patches(data, window)
    right = _columns(x.dtype, matrix, (groups,), target)
    write = partial(matmul, batch=(groups,), left=left, right=right, grouped=True)
    return channels_first(schedule.defer("conv", write, dtype, shape))


def pool(schedule: Schedule, x: Lazy, *, window: Window, combine: str) -> Lazy:
    work = Stencil(stored_by_pixel(schedule, _unwidened(x)), window, combine)
    return work.deferred(schedule, partial(stencil, work=work), x.dtype)


def attention(
    schedule: Schedule,
    queries: Lazy,
    keys: Lazy,
    values: Lazy,
    *others: Lazy,
    steps: Steps,
    nan_to_zero: bool,
) -> Lazy:
    operands = [schedule.store(_unwidened(x)) for x in (queries, transposed(keys), values)]
    work = Attention.of(operands, steps, [score_operand(schedule, x) for x in others], nan_to_zero)
    parts = Parts.of(work)
    if parts.is_used != 0:
        schedule.launch("attention", parts.compute)
    write = parts.merge if parts.is_used == 1 else partial(attention_kernel, parts=parts)
    return work.deferred(schedule, write)


def attention_gradient(
    schedule: Schedule,
    queries: Lazy,
    keys: Lazy,
    values: Lazy,
    incoming: Lazy,
    *others: Lazy,
    steps: Steps,
    back: Steps,
    nan_to_zero: bool,
    target: GpuTarget,
) -> Lazy:
    """Five matmuls and two passes over the scores, which exist for one layer at a time."""
    multiply = partial(dot, schedule, target=target)
    queries, keys, values, incoming = map(schedule.store, (queries, keys, values, incoming))
    operands, used = [score_operand(schedule, x) for x in others], sum(count for *_, count in steps)

    def apply(op: str, *inputs: Lazy, dtype: DType = F32) -> Lazy:
        return lower_maps.elementwise(schedule, op, list(inputs), dtype)

    def over_keys(combine: str, x: Lazy) -> Lazy:
        return lower_maps.reduce(schedule, x, combine=combine, axes=(len(x.shape) - 1,))

    raw = multiply(queries, keys)
    scores = schedule.store(Lazy(raw.shape, stepped(raw.term, steps, operands[:used])))
    weights = apply("exp", apply("sub", scores, over_keys("max", scores)))
    weights = apply("div", weights, over_keys("add", weights))
    if nan_to_zero:
        zero = Lazy(weights.shape, Literal(F32, 0))
        weights = apply("where", apply("eq", weights, weights, dtype=BOOL), weights, zero)
    weights = schedule.store(weights)

    slopes = schedule.store(multiply(incoming, transposed(values)))
    slopes = apply("mul", weights, apply("sub", slopes, over_keys("add", apply("mul", weights, slopes))))
    slopes = schedule.store(Lazy(slopes.shape, stepped(slopes.term, back, operands[used:]), slopes.sweep))

    whole, places = gradient_places(queries, transposed(keys), values)
    pairs = (slopes, transposed(keys)), (transposed(slopes), queries), (transposed(weights), incoming)
    for pair, place in zip(pairs, places, strict=True):
        schedule.assign(multiply(*pair), place)
    return whole


def _columns(left: DType, matrix: Lazy, batch: Shape, target: GpuTarget) -> TileSource:
    """The right side of a matmul. A constant is packed, unless that would be mostly padding."""
    *own, depth, columns = matrix.shape
    if not matrix.is_constant or columns in range(PANEL // 2):
        return Strided(transposed(matrix).broadcast((*batch, columns, depth)))
    format = choose_format(left, matrix, target)
    packed, size = format.packed(matrix, PANEL), depth * ceil_div(columns, PANEL) * format.row_length(PANEL)
    return PackedColumns(format, packed, Lazy.dense(packed, (*own, size)).access.strides[:-1], columns, depth)


def _sum_dtype(operand: Lazy) -> DType:
    return I32 if operand.dtype in (I8, U8) else operand.dtype


def _unwidened(x: Lazy) -> Lazy:
    """Kernels widen half floats as they load them, which spares a copy."""
    term = x.term
    if isinstance(term, Apply) and (term.op, term.dtype) == ("cast", F32) and is_half(term.operands[0].dtype):
        return Lazy(x.shape, term.operands[0], x.sweep)
    return x
