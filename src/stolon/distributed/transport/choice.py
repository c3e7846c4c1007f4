"""Which kind of link serves a `transport`."""

from stolon.distributed.transport.link import Link
from stolon.system.pages import CAN_SHARE_PAGES


def link_type(transport: str, is_local: bool) -> type[Link]:
    if transport == "rdma":
        from stolon.distributed.transport.rdma import RdmaLink  # and with it libibverbs

        return RdmaLink
    if is_local and CAN_SHARE_PAGES:
        from stolon.distributed.transport.shared_memory import SharedMemoryLink

        return SharedMemoryLink
    return Link
