"""Chooses the layers to chain. A link is a tensor that one layer makes and only the next one reads."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

from stolon.codegen.cpu.chains.kernel import chain
from stolon.codegen.cpu.chains.layers import BandedKernel, ChainLayer
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy, likely
from stolon.codegen.expressions.terms import Buffer, accesses
from stolon.codegen.schedule.schedule import KernelStep, Step
from stolon.core.dims import product

SMALLEST_LINK = 800 << 10  # bytes; a smaller tensor stays in the cache anyway
MOST_WEIGHT_BYTES = 640 << 10  # every step reads them all, so they must stay there too
MOST_LAYERS, MOST_WINDOWS = 5, 2
MOST_REPEATED = 8  # products for each element of a link, which take less time than fetching it would
BAND_LINES, BAND_SAMPLES = 32, 1024  # how long a band of an image, or of a signal, can be expected to be


def chained(steps: Sequence[Step]) -> list[Step]:
    """The largest links are closed first. A chain runs where its last layer did."""
    kernels = {position: step for position, step in enumerate(steps) if isinstance(step, KernelStep)}
    chains: dict[int, list[ChainLayer]] = {}
    for maker, reader in sorted(_links(kernels), key=lambda link: -_likely_bytes(link[1].kernel.data)):
        joined = [*chains.get(maker.position, [maker]), *chains.get(reader.position, [reader])]
        if _fit_together(joined):
            chains |= {layer.position: joined for layer in joined}
    result = []
    for position, step in enumerate(steps):
        if position not in chains:
            result.append(step)
        elif position == (joined := chains[position])[-1].position:
            heaviest = kernels[max(joined, key=lambda layer: layer.kernel.weight_bytes).position]
            result.append(
                KernelStep("chain", partial(chain, layers=joined), heaviest.origin, heaviest.backend)
            )
    return result


def _links(kernels: Mapping[int, KernelStep]) -> Iterator[tuple[ChainLayer, ChainLayer]]:
    """Each one's maker and reader."""
    deferred = ((position, step.parts) for position, step in kernels.items() if step.parts)
    layers = [
        ChainLayer(*parts, position) for position, parts in deferred if isinstance(parts[0], BandedKernel)
    ]
    readers = [x for x in layers if x.kernel.private and x.kernel.data.is_dense()]
    uses = Counter(x.kernel.data.buffer for x in readers)  # a deferred kernel may have been run twice
    makers = {
        x.result: x for x in layers if Lazy(x.epilogue.work.shape, x.epilogue.work.destination).is_dense()
    }
    maps = {x.work.destination.buffer: (x.work, position) for position, x in kernels.items() if x.work}
    for reader in readers:
        data = reader.kernel.data
        if uses[data.buffer] == 1 and _likely_bytes(data) >= SMALLEST_LINK:
            maker = _as_layer(*maps[data.buffer], data) if data.buffer in maps else makers.get(data.buffer)
            if maker and maker.epilogue.columns == data.shape[-1]:
                yield maker, reader


def _as_layer(work: Assignment, position: int, result: Lazy) -> ChainLayer | None:
    """Elementwise work, as the epilogue of nothing."""
    rows = work.as_matrix(work.destination.strides, product(result.shape[:-1]), result.shape[-1:])
    if rows is None or any(access.strides[-1] not in (0, 1) for access in accesses(rows.value)):
        return None
    epilogue = RowEpilogue(rows, Buffer(result.dtype, 0), result.shape[-1])
    return ChainLayer(BandedKernel(_map_rows, result), epilogue, position)


def _map_rows(k: CpuKernel, epilogue: RowEpilogue) -> None:
    assert epilogue.band is not None
    (top, count), columns = epilogue.band, epilogue.columns
    with k.loop(top, top + count) as row:
        epilogue.write(k, row, 0, k.size(columns), None, columns % k.lanes == 0)


def _likely_bytes(x: Lazy) -> int:
    return likely(product(x.shape)) * x.dtype.itemsize


def _fit_together(layers: list[ChainLayer]) -> bool:
    kernels = [layer.kernel for layer in layers]
    windowed = [kernel for kernel in kernels if kernel.window]
    return (
        len(kernels) <= MOST_LAYERS
        and len(windowed) <= MOST_WINDOWS
        and sum(kernel.weight_bytes for kernel in kernels) <= MOST_WEIGHT_BYTES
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
