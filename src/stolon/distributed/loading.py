"""`stolon.load`, for a model in stages."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase

from stolon.backends.cpu.device import Device
from stolon.backends.discovery import DeviceLike, check_placing
from stolon.core.errors import DeviceError, InputError
from stolon.core.sizes import parse_size
from stolon.distributed.executor import StagedExecutor
from stolon.distributed.job import Job
from stolon.distributed.launch.launcher import Launcher
from stolon.distributed.launch.ray_launcher import RayLauncher
from stolon.distributed.partition.decoders import partition_decoder
from stolon.distributed.partition.split import partition
from stolon.distributed.transport.choice import link_type
from stolon.distributed.transport.wire import Format
from stolon.distributed.worker_group import WorkerGroup
from stolon.distributed.workers.stage import Settings
from stolon.loading.linking import check_threads
from stolon.loading.sources import ModelLike, open_source
from stolon.program.decoding import Decoding, Unbatchable
from stolon.program.stages import Split, Stage
from stolon.storage.source import Source
from stolon.system import forks
from stolon.system.cores import available_cores
from stolon.system.interrupts import allowed, deferred


def load_in_stages(
    model: ModelLike,
    devices: Sequence[DeviceLike],
    threads: int | None,
    precision: str,
    memory_limit: int | str | None,
    fallback: bool,
    placement: Mapping[str, DeviceLike] | None,
    cluster: str | None,
    transport: str,
    decoding: Decoding | None,
) -> StagedExecutor:
    """With `decoding`, a language model's stages keep its cache in pages if they can."""
    check_threads(threads)
    check_placing(placement, precision)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    if threads is None and cluster is None:
        threads = max(1, available_cores() // len(devices))
    names, overrides = [*map(_name, devices)], {glob: _name(x) for glob, x in (placement or {}).items()}
    with forks.excluded():
        link_type(transport, cluster is None).check()
    if placement or set(names) != {"cpu"}:
        decoding = None
    source = open_source(model)
    with deferred(), ExitStack() as on_failure:
        on_failure.callback(source.close)
        with allowed(), forks.excluded(), allowed():
            split = _split(source, len(devices), limit, decoding)
            placements = [_placement_in(stage, overrides) for stage in split.stages]
        for glob in set(overrides).difference(*placements):
            raise InputError(f"the placement {glob!r} matches no node of the model")
        for edge in split.edges:
            Format(edge)  # which refuses what no edge can carry, before any worker starts
        settings = [
            Settings(name, threads, precision, limit, bool(fallback), own, transport, stage.decoding)
            for name, own, stage in zip(names, placements, split.stages, strict=True)
        ]
        launcher = Launcher() if cluster is None else RayLauncher(cluster, names, threads)
        group = WorkerGroup(launcher, on_close=source.close)
        on_failure.callback(group.close)
        with allowed():
            staged = StagedExecutor(Job(source, split, settings, group))
        on_failure.pop_all()
    return staged


def _split(source: Source, count: int, limit: int | None, decoding: Decoding | None) -> Split:
    if decoding is None:
        return partition(source, count, limit)
    try:
        return partition_decoder(source, decoding._replace(may_page=True), count, limit)
    except Unbatchable as reason:
        return replace(partition(source, count, limit), why_unpaged=str(reason))


def _placement_in(stage: Stage, placement: Mapping[str, str]) -> dict[str, str]:
    """The other globs may be for other stages."""
    return {
        glob: to for glob, to in placement.items() if any(fnmatchcase(x, glob) for x in stage.node_names())
    }


def _name(device: DeviceLike) -> str:
    """Only the worker can tell whether its machine has the device."""
    if not isinstance(device, str | Device):
        raise DeviceError(f"there is no device {device!r}; a name is 'cpu', 'opencl[:N]' or 'cuda[:N]'")
    return device if isinstance(device, str) else device.name
