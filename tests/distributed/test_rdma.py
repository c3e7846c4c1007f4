"""Stages over RDMA. `make test-rdma` runs these in a guest that has a device.

Compiling takes minutes there, so it first runs this module as a program on the host, to fill a cache.
"""

import os
import resource
import signal
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pytest

import stolon
from stolon.distributed.transport.choice import link_type
from stolon.distributed.transport.link import Payload
from stolon.system.pages import PAGE
from stolon.system.rdma_ports import DEVICES, port_towards
from tests.helpers.stages import LAYERS, feeds_of, kill, staged
from tests.helpers.systems import as_root

HERE = "ipc://here"
NOBODY = 65534
BATCHES = [feeds_of(rows) for rows in (5, 0, 1, 600, 5)]


def packets_received():
    port = port_towards(None)
    if not (counter := DEVICES / port.device / f"ports/{port.number}/hw_counters/rcvd_pkts").exists():
        pytest.skip("needs the counters of Soft-RoCE")
    return int(counter.read_text())


def linked(link_type):
    first, second = link_type(HERE), link_type(HERE)
    first.meet(second.greeting)
    second.meet(first.greeting)
    return first, second


@pytest.mark.parametrize("stages", [2, 3])
def test_stages_match_one_process_and_a_killed_worker_is_replaced(rdma, stages):
    with stolon.load(LAYERS, threads=1) as whole:
        expected = [*whole.map(BATCHES)]
    with staged(LAYERS, stages, transport=rdma) as (model, pids):
        before = packets_received()
        np.testing.assert_equal([*model.map(BATCHES)], expected)
        ends = [*(x["x"] for x in BATCHES), *(y for results in expected for y in results.values())]
        assert (packets_received() - before) * 1024 > sum(x.nbytes for x in ends)  # 1 KiB is the guest's MTU
        if stages == 2:
            victim = pids()[1]
            os.kill(victim, signal.SIGSTOP)  # so that the step is in flight when it dies
            pending = model.submit(BATCHES[0])
            kill(victim)
            with pytest.raises(stolon.WorkerError, match="stage 1"):
                pending.result()
            np.testing.assert_equal([*model.map(BATCHES)], expected)


def test_a_peer_can_write_only_to_the_buffers_of_its_own_link(rdma):
    ones = [Payload(0, np.ones(8, np.uint8))]
    (sender, receiver), (stranger, _) = linked(link_type(rdma, True)), linked(link_type(rdma, True))
    buffer = receiver.open(PAGE)
    with pytest.raises(OSError, match=r"(?i)remote access|REM_ACCESS"):
        stranger.write(buffer.location, ones)
    with pytest.raises(OSError, match=r"(?i)remote access|REM_ACCESS"):
        sender.write(buffer.location, [Payload(PAGE - 4, ones[0].data)])
    assert not buffer.memory.any()


def test_a_write_to_a_peer_that_has_gone_fails(rdma):
    sender, receiver = linked(link_type(rdma, True))
    buffer = receiver.open(PAGE)
    sender.write(buffer.location, [Payload(8, np.ones(8, np.uint8))])
    receiver.close()
    with pytest.raises(OSError, match=r"(?i)retry"):
        sender.write(buffer.location, [Payload(0, np.ones(8, np.uint8))])
    assert np.flatnonzero(buffer.memory).tolist() == [*range(8, 16)]


@contextmanager
def locking_at_most(nbytes):
    """Root may lock any amount."""
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, limits[1]))
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


@as_root
def test_too_low_a_limit_on_locked_memory_says_what_to_do(rdma):
    link = link_type(rdma, True)(HERE)
    with (
        locking_at_most(64 << 10),
        pytest.raises(stolon.DeviceError, match=r"cannot lock 1.0 MiB.*ulimit -l"),
    ):
        link.open(1 << 20)


def test_the_route_to_an_address_of_the_card_leads_to_its_gid(rdma):
    port = port_towards(None)
    assert port_towards(str(port.gid.ipv4_mapped or port.gid)) == port


def test_a_machine_with_no_device_is_told_so():
    if any(DEVICES.glob("*")):
        pytest.skip("this machine has an RDMA device")
    with pytest.raises(stolon.DeviceError, match=r"no active RDMA device|RDMA needs"):
        stolon.load(LAYERS, stages=2, transport="rdma")


ROCE = {0: "fe80::1 RoCE v2", 1: "::ffff:10.0.0.1 IB/RoCE v1", 2: "::ffff:10.0.0.1 RoCE v2", 3: "::"}
CARDS = {
    "a": ("1: DOWN", "Ethernet", {0: "::ffff:10.1.0.1 RoCE v2"}),
    "b": ("4: ACTIVE", "Ethernet", ROCE),
    "c": ("4: ACTIVE", "Ethernet", {0: "::ffff:10.1.0.1 RoCE v2"}),
    "d": ("4: ACTIVE", "InfiniBand", {0: "fe80::2", 1: "fe80::"}),
}


@pytest.mark.parametrize(
    ("cards", "route", "expected"),
    [
        ("abcd", None, ("b", 1, 2)),
        ("abcd", "10.0.0.1", ("b", 1, 2)),
        ("abcd", "10.1.0.1", ("c", 1, 0)),
        ("abcd", "10.2.0.1", ("d", 1, 0)),
        ("abc", "10.2.0.1", "leaves from 10.2.0.1, which no RDMA device has"),
        ("a", None, "no active RDMA device"),
    ],
)
def test_the_port_is_chosen_by_the_route(cards, route, expected, tmp_path, monkeypatch):
    for name in cards:
        state, layer, gids = CARDS[name]
        files = {"state": state, "link_layer": layer}
        for index, (gid, _, kind) in ((index, text.partition(" ")) for index, text in gids.items()):
            files |= {f"gids/{index}": gid} | ({f"gid_attrs/types/{index}": kind} if kind else {})
        for path, text in files.items():
            (file := Path(tmp_path, name, "ports/1", path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")
    monkeypatch.setattr("stolon.system.rdma_ports._address_towards", ip_address)
    if isinstance(expected, str):
        with pytest.raises(stolon.DeviceError, match=expected):
            port_towards(route, tmp_path)
    else:
        assert port_towards(route, tmp_path)[:3] == expected


if __name__ == "__main__":
    for count in (1, 2, 3):
        with stolon.load(LAYERS, stages=count, threads=1) as filling:
            list(filling.map(BATCHES))
