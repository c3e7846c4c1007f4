"""The ends of edges, over each kind of link."""

import os
import random
import time
from pathlib import Path

import numpy as np
import pytest

from stolon.core.errors import InputError, MemoryLimitError, StolonError
from stolon.distributed.transport.wire import EdgeError
from stolon.program.stages import OWNER
from stolon.runtime.offload.budget import Budget, Need, Use
from tests.helpers.edges import NUMERIC, PATIENCE, ROWS, deliver, edge, full
from tests.helpers.systems import forks

MIB = 1 << 20
on_each_link = pytest.mark.parametrize("job", ["tcp", "shared", "rdma"], indirect=True)


def admitting(budget):
    return lambda nbytes: budget.admit_batch(Need(nbytes, use=Use.KEPT), lambda: None)


@pytest.fixture
def opened(job, monkeypatch):
    """The size of each buffer that is opened to a peer."""
    sizes, original = [], job.link_type.open
    monkeypatch.setattr(job.link_type, "open", lambda link, size: sizes.append(size) or original(link, size))
    return sizes


@on_each_link
def test_every_type_crosses_at_changing_shapes(job):
    edges = [edge(number, dtype=dtype) for number, dtype in enumerate(NUMERIC.values())]
    ends, rng = job.pair(edges), np.random.default_rng(0)
    for step, shape in enumerate([(0,), (), (3, 0, 2), (5,), (300, 70), (1,) * 32, (2, 3, 4)]):
        sent = {
            each.name: np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).T
            for each, dtype in zip(edges, NUMERIC.values(), strict=True)
        }
        received = job.carry(*ends, step, sent)
        assert received.keys() == sent.keys()
        for name, array in received.items():
            assert (array.dtype, array.shape) == (sent[name].dtype, sent[name].shape)
            assert array.tobytes() == sent[name].tobytes()


@on_each_link
def test_a_large_tensor_arrives_whole_and_outlives_its_edges(job):
    sender, receiver = job.pair([edge(shape=(MIB + 5,))])
    received = job.carry(sender, receiver, 0, {"t0": np.arange(MIB + 5, dtype=np.float32)})
    receiver.close()
    np.testing.assert_array_equal(received["t0"], np.arange(MIB + 5))


@on_each_link
def test_blocks_are_opened_once_and_used_again(job, opened):
    ends = job.pair([edge()])
    for step in range(20):
        assert set(job.carry(*ends, step, {"t0": full(step, (5000 - 100 * step,))})["t0"]) == {step}
    assert len(opened) == 3  # two that are lent, and one that is read


@on_each_link
def test_a_block_is_not_lent_again_while_a_view_of_it_lives(job):
    ends = job.pair()
    kept = [job.carry(*ends, step, {"t0": full(step)})["t0"][1:] for step in range(12)]
    assert [np.unique(x).tolist() for x in kept] == [[step] for step in range(12)]


@on_each_link
def test_steps_that_grow_cross_the_credits_in_flight(job):
    sender, receiver = job.pair([edge()])
    rng = random.Random(0)
    sizes = [rng.randrange(2) * rng.randrange(int(1.3**step) + 1) for step in range(48)]
    for step, size in enumerate(sizes):
        sender.send(step, {"t0": full(step, (size,))})
    job.threads.submit(sender.drain)
    for step, size in enumerate(sizes):
        np.testing.assert_array_equal(receiver.receive()["t0"], full(step, (size,)))


@forks
@on_each_link
def test_a_forked_child_that_drops_everything_harms_nothing(job):
    ends = job.pair()
    received = job.carry(*ends, 0, {"t0": full(7)})
    if not (child := os.fork()):
        del received
        for end in ends:
            end._links, end._arrivals, end._departures = {}, {}, {}
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(received["t0"], full(7))
    np.testing.assert_array_equal(job.carry(*ends, 1, {"t0": full(8)})["t0"], full(8))


def test_a_copied_tensor_may_change_while_it_waits_for_credit(job):
    sender, receiver = job.pair()
    sender.send(0, {"t0": (array := full(1))}, copy=True)
    array[...] = 2
    job.threads.submit(sender.drain)
    np.testing.assert_array_equal(receiver.receive()["t0"], full(1))


def test_a_step_waits_for_all_senders_and_one_senders_skip_ends_it(job):
    edges = [edge(0, 0, 2), edge(1, 1, 2)]
    first, second, receiver = job.connect({index: job.node(index, edges) for index in range(3)})
    for step in range(2):
        first.send(step, {"t0": full(step)})
    second.skip(0)
    second.send(1, {"t1": full(10)})
    for sender in (first, second):
        job.threads.submit(sender.drain)
    assert receiver.receive() is None
    np.testing.assert_equal(receiver.receive(), {"t0": full(1), "t1": full(10)})


def test_a_wrong_call_sends_nothing(job):
    sender, receiver = job.pair()
    for tensors in ({"t0": np.ones((2, 3))}, {"t0": full(0, (3,))}):
        with pytest.raises(InputError, match=r"edge 0 \('t0'"):
            sender.send(0, tensors)
    deliver(sender, 0)
    assert receiver.receive() is None
    with pytest.raises(InputError, match="step 1 is the next to be sent"):
        sender.skip(0)


def test_credits_stop_a_fast_sender(job):
    sender, receiver = job.pair()
    job.carry(sender, receiver, 0, {"t0": full(0)})
    for step in (1, 2):
        deliver(sender, step, {"t0": full(step)})
    third = job.threads.submit(deliver, sender, 3, {"t0": full(3)})
    with pytest.raises(TimeoutError):
        third.result(0.1)
    assert [receiver.receive()["t0"][0, 0] for _ in range(3)] == [1, 2, 3]
    third.result()


@on_each_link
@pytest.mark.parametrize("is_limited", [False, True])
def test_skip_edges_do_not_deadlock(job, is_limited):
    ends = [(OWNER, 0), (OWNER, 2), (0, 1), (0, 2), (1, 2), (0, OWNER), (2, OWNER), (OWNER, OWNER)]
    edges, steps = [edge(number, *pair) for number, pair in enumerate(ends)], range(20)
    stages = {n: job.node(n, edges, admitting(Budget(5 * MIB)) if is_limited else None) for n in range(3)}
    owner, *workers = job.connect({OWNER: job.node(OWNER, edges), **stages})

    def work(node, rng):
        for step in steps:
            total = full(step, (4000 * step + 1,)) if node is owner else sum(node.receive().values())
            time.sleep(rng.choice([0, 0, 0.002]))
            node.send(step, {each.name: total for each in edges})
            if node is not owner:  # whose credit comes to the thread that receives
                node.drain()

    working = [job.threads.submit(work, node, random.Random(n)) for n, node in enumerate((owner, *workers))]
    for step in steps:
        results = {name: np.unique(array).tolist() for name, array in owner.receive().items()}
        assert results == {"t5": [step], "t6": [3 * step], "t7": [step]}
    for future in working:
        future.result()


@on_each_link
def test_blocks_and_the_links_own_buffers_count_against_a_limit(job, opened):
    budget = Budget(MIB + job.link_type.overhead)
    sender, receiver = job.pair([edge()], admitting(budget))
    for step, size in enumerate([MIB // 16, MIB // 16, MIB // 2, MIB // 4, 0]):
        sender.send(step, {"t0": full(step, (size,))})
    job.threads.submit(sender.drain)
    for step in (0, 1):
        assert set(receiver.receive()["t0"]) == {step}
        assert budget.room(*Use) == MIB - receiver.bytes_to_receive({"t0": MIB // 4}) + job.link_type.overhead
    assert isinstance(receiver.receive(), MemoryLimitError)
    assert set(receiver.receive()["t0"]) == {3}
    assert receiver.receive()["t0"].size == 0
    assert (budget.room(*Use), opened) == (MIB, [MIB // 4, MIB])


@on_each_link
def test_under_a_limit_nothing_is_queued_at_either_end(job):
    sender, receiver = job.connect({n: job.node(n, [edge()], admitting(Budget(8 * MIB))) for n in (0, 1)})
    array = full(1, (MIB,))
    sending = job.threads.submit(deliver, sender, 0, {"t0": array})
    with pytest.raises(TimeoutError):
        sending.result(0.1)
    receiving = job.threads.submit(receiver.receive)
    sending.result()
    array[...] = 2
    assert (receiving.result()["t0"] == 1).all()


@on_each_link
@pytest.mark.parametrize("first", [0, 1])
def test_either_end_may_connect_first(job, first):
    nodes = {index: job.node(index, [ROWS]) for index in (0, 1)}
    routes = {index: node.address for index, node in nodes.items()}
    nodes[first].connect(routes)
    time.sleep(0.05)
    nodes[1 - first].connect(routes)
    np.testing.assert_array_equal(job.carry(*nodes.values(), 0, {"t0": full(7)})["t0"], full(7))


@on_each_link
def test_a_lost_connection_names_its_edge(job):
    sender, receiver = job.pair()
    job.carry(sender, receiver, 0, None)
    sender.close()
    with pytest.raises(EdgeError, match=r"edge 0 .* lost its connection to stage 0") as caught:
        receiver.receive()
    assert caught.value.peer == 0


@pytest.mark.parametrize("job", ["ipc", "tcp"], indirect=True)
def test_an_address_where_nobody_listens_names_its_edge(job):
    receiver, gone = job.node(1, [ROWS]), job.node(0, [ROWS])
    gone.close()
    receiver.connect({0: gone.address})
    with pytest.raises(EdgeError, match=r"edge 0 .* lost its connection to stage 0"):
        receiver.receive()


@pytest.mark.parametrize("job", ["shared"], indirect=True)
def test_closing_ends_waits_and_leaves_nothing(job):
    (sender, other), (another, last) = job.pair(), job.pair()
    sender.send(0, {"t0": full(0)})
    waits = {sender: job.threads.submit(sender.drain), last: job.threads.submit(last.receive)}
    time.sleep(0.1)
    for node, future in waits.items():
        node.close()
        with pytest.raises(StolonError, match="closed"):
            future.result(PATIENCE)
    other.close()
    another.close()
    assert list(Path(job.folder).iterdir()) == []


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_an_idle_receiver_sleeps(job):
    waiting = job.threads.submit(job.pair()[1].receive)
    time.sleep(0.2)
    (clock,) = (time.pthread_getcpuclockid(thread.ident) for thread in job.threads._threads)
    before = time.clock_gettime_ns(clock)
    time.sleep(0.1)
    assert time.clock_gettime_ns(clock) == before
    assert not waiting.done()
