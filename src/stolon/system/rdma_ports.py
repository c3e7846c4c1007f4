"""Linux's RDMA ports, and the one that leads to a peer."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from stolon.core.errors import DeviceError

DEVICES = Path("/sys/class/infiniband")


class RdmaPort(NamedTuple):
    """An active port, with one of its addresses."""

    device: str
    number: int
    gid_index: int
    gid: IPv6Address
    kind: str  # "InfiniBand", "RoCE v2" or "IB/RoCE v1"


def port_towards(host: str | None, devices: Path = DEVICES) -> RdmaPort:
    """`host` is the peer's IP address, or None if it is on this machine."""
    # Where a port has several addresses, those that routers can carry come first.
    ports = sorted(_ports(devices), key=lambda x: (x[:2], x.kind != "RoCE v2", x.gid.is_link_local))
    if not ports:
        raise DeviceError(
            "this machine has no active RDMA device. Check the card's link with `rdma link`, give a "
            'container the files in /dev/infiniband, or use transport="socket"'
        )
    if host is None or (own := _address_towards(host)).is_loopback:
        return ports[0]
    on_route = (x for x in ports if (x.gid.ipv4_mapped or x.gid) == own)
    unrouted = (x for x in ports if x.kind == "InfiniBand")  # whose fabric needs no IP address
    if port := next(on_route, None) or next(unrouted, None):
        return port
    raise DeviceError(
        f"the route to {host} leaves from {own}, which no RDMA device has. Start each node with a "
        '--node-ip-address on its RDMA interface, or use transport="socket"'
    )


def _address_towards(host: str) -> IPv4Address | IPv6Address:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # which looks the route up, and sends nothing
        return ip_address(probe.getsockname()[0])


def _ports(devices: Path) -> Iterator[RdmaPort]:
    for entry in devices.glob("*/ports/*/gids/*"):
        port = entry.parents[1]
        with suppress(OSError):  # an unused entry has no type
            if "ACTIVE" in (port / "state").read_text() and int(
                gid := IPv6Address(entry.read_text().strip())
            ):
                if (kind := (port / "link_layer").read_text().strip()) != "InfiniBand":
                    kind = (port / "gid_attrs" / "types" / entry.name).read_text().strip()
                elif entry.name != "0":  # the others are aliases, or have only the subnet's prefix
                    continue
                yield RdmaPort(port.parents[1].name, int(port.name), int(entry.name), gid, kind)
