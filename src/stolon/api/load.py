"""`stolon.load`: a model in this process, or in stages."""

from collections.abc import Mapping, Sequence

from stolon.api.model import Model
from stolon.backends.discovery import DeviceLike
from stolon.core.errors import InputError
from stolon.loading.linking import link, new_shared, programs_for
from stolon.loading.sources import ModelLike
from stolon.system import forks

MOST_STAGES = 256
TRANSPORTS = ("socket", "rdma")


def load(
    model: ModelLike,
    *,
    device: DeviceLike | Sequence[DeviceLike] = "cpu",
    threads: int | None = None,
    precision: str = "exact",
    memory_limit: int | str | None = None,
    fallback: bool = True,
    placement: Mapping[str, DeviceLike] | None = None,
    stages: int = 1,
    cluster: str | None = None,
    transport: str = "socket",
) -> Model:
    """Compile a model, or take it from the cache.

    `model` is a path, bytes, an `onnx.ModelProto` or `"hf://owner/repository[@revision]/file.onnx"`.
    `threads` defaults to the cores that the process may use, and never changes a result.
    `memory_limit` is in bytes, or text such as `"256MiB"`.
    `placement` sends the nodes whose names match a glob to another device than `device`.
    `precision` allows products of reduced precision: `"bf16"` on some CPUs, and `"tf32"` on some GPUs.
    If the model needs ONNX's reference evaluator, `fallback=True` warns and `fallback=False` refuses.

    `stages` splits the model among that many worker processes, on this machine or on the Ray `cluster` at
    that address. `threads` and `memory_limit` are then for each stage, and `device` may list one for each.
    `transport="rdma"` carries the tensors between them by RDMA.
    """
    devices = devices_of_stages(device, stages, transport)
    if stages > 1 or cluster is not None:
        with forks.excluded():
            from stolon.distributed.loading import load_in_stages  # and with it onnx and ZeroMQ

        options = threads, precision, memory_limit, fallback, placement, cluster, transport
        return Model(load_in_stages(model, devices, *options, None))
    shared = new_shared(devices[0], threads, memory_limit, None)
    programs = programs_for(model, shared, placement, precision)
    return Model(link(programs, programs.name, shared, fallback), on_close=shared.close)


def devices_of_stages(
    device: DeviceLike | Sequence[DeviceLike], stages: int, transport: str
) -> list[DeviceLike]:
    if transport not in TRANSPORTS:
        raise InputError(f"transport must be 'socket' or 'rdma', not {transport!r}")
    if not isinstance(stages, int) or isinstance(stages, bool) or not 1 <= stages <= MOST_STAGES:
        raise InputError(f"stages must be a whole number from 1 to {MOST_STAGES}, not {stages!r}")
    if isinstance(device, str) or not isinstance(device, Sequence):
        return [device] * stages
    if len(device) != stages:
        raise InputError(f"a list of devices has one for each stage, so {stages}, not {len(device)}")
    return list(device)
