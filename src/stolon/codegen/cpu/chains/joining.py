"""Chooses the layers to chain. A link is a tensor that one layer makes and only the next one reads."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.chains.kernel import LINKS_SHARE, chain
from stolon.codegen.cpu.chains.layers import BandedKernel, ChainLayer
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy, likely
from stolon.codegen.expressions.terms import Buffer, accesses
from stolon.codegen.schedule.schedule import KernelStep, Step
from stolon.core.dims import product

SMALLEST_LINK = 800 << 10  # bytes; a smaller tensor stays in the cache anyway
MOST_LAYERS, MOST_WINDOWS = 5, 2
MOST_REPEATED = 8  # products for each element of a link, which take less time than fetching it would
BAND_LINES, BAND_SAMPLES = 32, 1024  # how long a band of an image, or of a signal, can be expected to be

Chain: TypeAlias = dict[int, ChainLayer]  # by position among the steps


def chained(steps: Sequence[Step], target: Target) -> list[Step]:
    """The largest links are closed first. A chain runs where its last layer did."""
    kernels = {position: step for position, step in enumerate(steps) if isinstance(step, KernelStep)}
    chains: dict[int, Chain] = {}
    for link in sorted(_links(kernels), key=lambda link: -_likely_bytes(link[max(link)].kernel.data)):
        joined = chains.get(min(link), {}) | link | chains.get(max(link), {})
        if _fit_together([layer.kernel for layer in joined.values()], target):
            chains |= dict.fromkeys(joined, joined)
    result = []
    for position, step in enumerate(steps):
        if position not in chains:
            result.append(step)
        elif position == max(joined := chains[position]):
            _, _, origin, backend, *_ = kernels[max(joined, key=lambda at: joined[at].kernel.weight_bytes)]
            result.append(KernelStep("chain", partial(chain, layers=[*joined.values()]), origin, backend))
    return result


def _links(kernels: Mapping[int, KernelStep]) -> Iterator[Chain]:
    """Each one's maker and reader."""
    deferred = {position: step.parts for position, step in kernels.items() if step.parts}
    layers = {at: ChainLayer(*parts) for at, parts in deferred.items() if isinstance(parts[0], BandedKernel)}
    readers = {at: x.kernel.data for at, x in layers.items() if x.kernel.private and x.kernel.data.is_dense()}
    uses = Counter(data.buffer for data in readers.values())  # a deferred kernel may have been run twice
    works = {at: x.work for at, x in kernels.items() if x.work}
    works |= {at: x.epilogue.work for at, x in layers.items()}
    writers = {work.destination.buffer: position for position, work in works.items()}
    for position, data in readers.items():
        at = writers.get(data.buffer)
        if at is not None and uses[data.buffer] == 1 and _likely_bytes(data) >= SMALLEST_LINK:
            maker = layers.get(at) or _as_layer(works[at], data)
            if maker and maker.epilogue.columns == data.shape[-1] and _writes_in_order(maker.epilogue.work):
                yield {at: maker, position: layers[position]}


def _writes_in_order(work: Assignment) -> bool:
    return Lazy(work.shape, work.destination).is_dense()


def _as_layer(work: Assignment, result: Lazy) -> ChainLayer | None:
    """Elementwise work, as the epilogue of nothing."""
    rows = work.as_matrix(work.destination.strides, product(result.shape[:-1]), result.shape[-1:])
    if rows is None or any(access.strides[-1] not in (0, 1) for access in accesses(rows.value)):
        return None
    epilogue = RowEpilogue(rows, Buffer(result.dtype, 0), result.shape[-1])
    return ChainLayer(BandedKernel(_map_rows, result), epilogue)


def _map_rows(k: CpuKernel, epilogue: RowEpilogue) -> None:
    assert epilogue.band is not None
    (top, count), columns = epilogue.band, epilogue.columns
    with k.loop(top, top + count) as row:
        epilogue.write(k, row, 0, k.size(columns), None, columns % k.lanes == 0)


def _likely_bytes(x: Lazy) -> int:
    return likely(product(x.shape)) * x.dtype.itemsize


def _fit_together(kernels: list[BandedKernel], target: Target) -> bool:
    """Every step reads all the weights, so they must stay in the cache."""
    windowed = [kernel for kernel in kernels if kernel.window]
    return (
        len(kernels) <= MOST_LAYERS
        and len(windowed) <= MOST_WINDOWS
        and sum(kernel.weight_bytes for kernel in kernels) <= target.cache_bytes * (1 - LINKS_SHARE)
        and all(a.lines_made(a.lines_read) == b.lines_read for a, b in pairwise(windowed))
        and all(_repeats_little(kernels[:position], kernel) for position, kernel in enumerate(kernels))
    )


def _repeats_little(before: list[BandedKernel], reader: BandedKernel) -> bool:
    """The layers before a window compute the lines at a band's edge twice."""
    if (window := reader.window) is None:
        return True
    band = min(likely(reader.lines_read.height), BAND_LINES if len(window.sizes) > 1 else BAND_SAMPLES)
    weights, channels = sum(kernel.weight_bytes for kernel in before) // 4, likely(reader.data.shape[-1])
    return (window.spans[0] - window.strides[0]) * weights <= MOST_REPEATED * band * channels
