"""The wire format, ZeroMQ's sockets, and the ends of edges."""

import os
import random
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
import zmq

from stolon.core.errors import InputError, MemoryLimitError, ModelError, StolonError
from stolon.core.ports import Port
from stolon.distributed.transport.edges import Edges
from stolon.distributed.transport.wire import HEADER, EdgeError, Format, MessageKind, parse
from stolon.distributed.transport.zeromq import ZeroMq, new_key, private_folder, remove_folder
from stolon.memory.arrays import lease_of
from stolon.memory.pool import Pool
from stolon.program.stages import OWNER, Edge
from stolon.runtime.offload.budget import Budget, Use

PATIENCE = 60
NUMERIC = {
    number: onnx.helper.tensor_dtype_to_np_dtype(number)
    for number in onnx.TensorProto.DataType.values()
    if number not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
}


def edge(number=0, source=0, destination=1, dtype=np.float32, shape=None):
    return Edge(number, f"t{number}", source, destination, Port(f"t{number}", np.dtype(dtype), shape))


ROWS = edge(shape=("n", 3))


def header(magic=b"STLN", version=2, kind=1, code=1, number=0, step=0, shape=(2, 3), nbytes=24, rank=None):
    sizes = (*shape, *[0] * (32 - len(shape)))
    rank = len(shape) if rank is None else rank
    return HEADER.pack(magic, version, kind, code, rank, number, step, nbytes, *sizes)


def signal(kind, **fields):
    return header(kind=kind, code=0, shape=(), nbytes=0, **fields)


def parsed(frames, edges=(ROWS,)):
    return parse([memoryview(frame) for frame in frames], {each.number: Format(each) for each in edges})


def full(value, shape=(2, 3)):
    return np.full(shape, value, np.float32)


class Job:
    """Nodes in one process. Whatever it opens is closed when the test ends, and its nodes if that hangs."""

    def __init__(self, stack, is_tcp):
        self._stack, self._nodes, self.key = stack, [], new_key()
        self.folder = private_folder()
        stack.callback(remove_folder, self.folder)
        self.network = self.closing(ZeroMq.tcp("127.0.0.1", self.key) if is_tcp else ZeroMq.ipc(self.folder))
        self.threads = stack.enter_context(ThreadPoolExecutor(8))
        watchdog = threading.Timer(PATIENCE, lambda: [node.close() for node in self._nodes])
        watchdog.start()
        stack.callback(watchdog.cancel)

    def closing(self, thing):
        self._stack.callback(thing.close)
        return thing

    def node(self, index, edges, credits=4, **options):
        self._nodes.append(self.closing(Edges(index, edges, self.network, credits, **options)))
        return self._nodes[-1]

    def connect(self, nodes):
        for node in nodes.values():
            node.connect({index: each.address for index, each in nodes.items()})
        return [*nodes.values()]

    def pair(self, edges=(ROWS,), credits=4, **receiving):
        return self.connect({0: self.node(0, edges, credits), 1: self.node(1, edges, credits, **receiving)})

    def raw_socket(self, kind, address):
        socket = self.closing(self.network.socket(kind))
        socket.connect(address)
        return socket

    def receiver_and_raw_sender(self, edges=(ROWS,), **options):
        credits, address = self.network.bind(zmq.PULL)
        self.closing(credits)
        receiver = self.node(1, edges, **options)
        receiver.connect({0: address})
        return receiver, self.raw_socket(zmq.PUSH, receiver.address)


def deliver(sender, step, tensors=None):
    """With no tensors, the step is skipped."""
    sender.skip(step) if tensors is None else sender.send(step, tensors)
    sender.drain()


def receive_all(receiver):
    """Until its edges fail."""
    while True:
        receiver.receive()


@pytest.fixture
def job(request):
    with ExitStack() as stack:
        yield Job(stack, getattr(request, "param", "ipc") == "tcp")


on_both = pytest.mark.parametrize("job", ["ipc", "tcp"], indirect=True)
on_tcp = pytest.mark.parametrize("job", ["tcp"], indirect=True)


def test_the_header_is_as_documented():
    written, data = Format(edge(7, dtype=np.int16)).encode(9, np.array([[1, 2, 3]], np.int16))
    start = "53544c4e 02 01 05 02 07000000 0900000000000000 0600000000000000 00000000"
    assert written == bytes.fromhex(f"{start} 0100000000000000 0300000000000000").ljust(288, b"\0")
    assert bytes(data) == bytes.fromhex("010002000300")


def test_types_have_onnxs_numbers():
    assert {Format(edge(dtype=dtype)).code: dtype for dtype in NUMERIC.values()} == NUMERIC


@pytest.mark.parametrize(
    "port", [Port("x", np.dtype(object), None), Port("x", np.dtype(np.float32), None, ("sequence",))]
)
def test_an_edge_of_objects_is_refused(port):
    with pytest.raises(ModelError, match=r"edge 0 \('x', from stage 0 to the owner\).*only numeric"):
        Format(Edge(0, "x", 0, OWNER, port))


BAD_MESSAGES = {
    "0 bytes of headers": [b""],
    "287 bytes of headers": [header()[:-1], bytes(24)],
    "289 bytes of headers": [header() + b"\0", bytes(24)],
    "starts with b'.x80": [b"\x80\x04" + header()[2:], bytes(24)],
    "version 1, not 2": [header(version=1)[:100]],
    "unknown kind 9": [header(kind=9), bytes(24)],
    "edge 5, which is not this node's": [header(number=5), bytes(24)],
    "int32, where it carries float32": [header(code=6), bytes(24)],
    "unknown type 200": [header(code=200), bytes(24)],
    "33 axes": [header(rank=33), bytes(24)],
    r"shape \[6\], where it expects": [header(shape=(6,)), bytes(24)],
    r"shape \[3, 2\], where it expects": [header(shape=(3, 2)), bytes(24)],
    "over 8 GiB": [header(shape=(1 << 62, 3), nbytes=0), b""],
    "gives 20 bytes": [header(nbytes=20), bytes(20)],
    "23 bytes for": [header(), bytes(23)],
    "25 bytes for": [header(), bytes(25)],
    "no bytes for": [header()],
    "24 bytes for .* takes 1200000000": [header(shape=(10**8, 3), nbytes=12 * 10**8), bytes(24)],
    "more frames": [header(), bytes(24), b""],
    "unused bytes": [header(shape=(2, 3, 1), rank=2), bytes(24)],
    "are not zero": [header(kind=MessageKind.SKIP)],
    "step 1 in a message for step 0": [header() + header(step=1), bytes(24), bytes(24)],
}
BAD_ORDER = {
    "step 0, but step 1 was due": [header() * 2, bytes(24), bytes(24)],
    "step 1, but step 0 was due": [header(step=1), bytes(24)],
    "step 4, but had credit only for steps below 4": [header(step=4), bytes(24)],
    "credit in the wrong direction": [signal(MessageKind.CREDIT)],
}


@pytest.mark.parametrize("problem", [*BAD_MESSAGES, *BAD_ORDER])
def test_a_bad_message_names_the_edge_and_allocates_nothing(job, problem):
    receiver, sender = job.receiver_and_raw_sender(pool=(pool := Pool()))
    sender.send_multipart((BAD_MESSAGES | BAD_ORDER)[problem])
    with pytest.raises(EdgeError, match=rf"edge 0 \('t0', from stage 0 to stage 1\).*{problem}"):
        receiver.receive()
    assert pool.stats().peak_reserved == 0


def test_an_empty_tensor_cannot_overflow_its_strides():
    with pytest.raises(EdgeError, match="over 8 GiB"):
        parsed([header(shape=(0, 1 << 40, 1 << 40), nbytes=0), b""], [edge()])


FUZZED = (ROWS, edge(1, dtype=np.int64), edge(2, dtype=np.bool_, shape=()))


def damaged_message(rng):
    arrays = (
        full(1, (rng.randrange(3), 3)),
        np.ones([rng.randrange(3)] * rng.randrange(4), int),
        np.array(True),
    )
    pairs = [Format(each).encode(0, array) for each, array in zip(FUZZED, arrays, strict=True)]
    frames = [bytearray(b"".join(first for first, _ in pairs)), *(bytearray(data) for _, data in pairs)]
    for _ in range(rng.randint(1, 2)):
        frame, field = rng.choice(frames), rng.randrange(3) * HEADER.size + rng.randrange(64)
        match rng.randrange(8):
            case 0:
                del frame[rng.randint(0, len(frame)) :]
            case 1:
                frame += rng.randbytes(rng.choice([1, 8, HEADER.size]))
            case 2:
                frames.insert(rng.randint(0, len(frames)), bytearray(rng.randbytes(rng.choice([0, 288]))))
            case 3 if len(frames) > 1:
                frames.pop(rng.randrange(len(frames)))
            case 4:
                frames[0][field : field + 8] = b"\xff" * 8
            case _:
                frames[0][field : field + 1] = bytes([rng.choice([0, 1, 2, 3, 4, 33, rng.randrange(256)])])
    return frames


def test_the_parser_takes_only_what_a_sender_could_have_written():
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        frames = damaged_message(rng)
        try:
            parts = parsed(frames, FUZZED)
        except EdgeError:
            refused += 1
            continue
        headers, payloads = b"", []
        for part in parts:
            form = Format(part.edge)
            if part.kind == MessageKind.TENSOR:
                first, data = form.encode(part.step, np.frombuffer(part.data, form.dtype).reshape(part.shape))
                headers += first
                payloads.append(bytes(data))
            else:
                headers += form.signal(part.kind, part.step)
        assert [headers, *payloads] == frames
    assert 3000 < refused < 4900


def test_a_live_receiver_survives_damaged_messages(job):
    rng, refused = random.Random(1), 0
    for _ in range(60):
        receiver, sender = job.receiver_and_raw_sender(FUZZED, pool=Pool())
        sender.send_multipart(damaged_message(rng))
        sender.send(signal(MessageKind.SKIP, step=99))  # ends the wait if the damage was harmless
        with pytest.raises(EdgeError, match=r"edge \d \('t\d'") as caught:
            receive_all(receiver)
        refused += "step 99" not in str(caught.value)
        receiver.close()
        sender.close()
    assert refused > 40


def test_a_step_that_was_taken_cannot_come_again(job):
    receiver, sender = job.receiver_and_raw_sender()
    sender.send(signal(MessageKind.SKIP))
    assert receiver.receive() is None
    sender.send(signal(MessageKind.SKIP))
    with pytest.raises(EdgeError, match="step 0, but step 1 was due"):
        receiver.receive()


@on_both
def test_zeromq_drops_a_frame_that_no_edge_could_carry(job):
    receiver, sender = job.receiver_and_raw_sender([edge(shape=(2, 3))])
    monitor = job.closing(sender.get_monitor_socket(zmq.EVENT_DISCONNECTED))
    sender.send_multipart([header(), bytes(4096)])
    assert monitor.poll(PATIENCE * 1000)
    sender.disable_monitor()
    job.raw_socket(zmq.PUSH, receiver.address).send_multipart([header(), full(7)])
    np.testing.assert_array_equal(receiver.receive()["t0"], full(7))


@on_both
@pytest.mark.parametrize("is_pooled", [False, True])
def test_every_type_crosses_at_changing_shapes(job, is_pooled):
    edges = [edge(number, dtype=dtype) for number, dtype in enumerate(NUMERIC.values())]
    sender, receiver = job.pair(edges, pool=Pool() if is_pooled else None)
    rng = np.random.default_rng(0)
    for step, shape in enumerate([(), (0,), (3, 0, 2), (5,), (300, 70), (1,) * 32, (2, 3, 4)]):
        sent = {
            each.name: np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).T
            for each, dtype in zip(edges, NUMERIC.values(), strict=True)
        }
        deliver(sender, step, sent)
        received = receiver.receive()
        assert received.keys() == sent.keys()
        for name, array in received.items():
            assert (array.dtype, array.shape) == (sent[name].dtype, sent[name].shape)
            assert array.tobytes() == sent[name].tobytes()
            assert lease_of(array) if is_pooled else array.flags.owndata


@on_both
def test_a_large_tensor_of_a_fixed_shape_fits_the_sockets_limit(job):
    sender, receiver = job.pair([edge(shape=(1 << 20,))], pool=(pool := Pool()))
    deliver(sender, 0, {"t0": np.arange(1 << 20, dtype=np.float32)})
    received = receiver.receive()
    receiver.close()
    np.testing.assert_array_equal(received["t0"], np.arange(1 << 20))
    assert pool.stats().used == 4 << 20
    del received
    assert pool.stats().used == 0


def test_a_copied_tensor_may_change_while_it_waits_for_credit(job):
    sender, receiver = job.pair(credits=1)
    deliver(sender, 0)
    sender.send(1, {"t0": (array := full(1))}, copy=True)
    array[...] = 2
    assert receiver.receive() is None
    sender.drain()
    np.testing.assert_array_equal(receiver.receive()["t0"], full(1))


def test_a_step_waits_for_all_senders_and_one_senders_skip_ends_it(job):
    edges = [edge(0, 0, 2), edge(1, 1, 2)]
    first, second, receiver = job.connect({index: job.node(index, edges) for index in range(3)})
    for step in range(3):
        deliver(first, step, {"t0": full(step)})
    deliver(second, 0)
    deliver(second, 1, {"t1": full(10)})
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
    sender, receiver = job.pair(credits=2)
    for step in range(2):
        deliver(sender, step, {"t0": full(step)})
    third = job.threads.submit(deliver, sender, 2, {"t0": full(2)})
    with pytest.raises(TimeoutError):
        third.result(0.1)
    assert [receiver.receive()["t0"][0, 0] for _ in range(3)] == [0, 1, 2]
    third.result()


@pytest.mark.parametrize(("credits", "is_limited"), [(1, False), (3, False), (3, True)])
def test_skip_edges_do_not_deadlock(job, credits, is_limited):
    ends = [(OWNER, 0), (OWNER, 2), (0, 1), (0, 2), (1, 2), (0, OWNER), (2, OWNER), (OWNER, OWNER)]
    edges, steps = [edge(number, *pair) for number, pair in enumerate(ends)], range(40)
    budgets = [Budget(1 << 20) if is_limited else None for _ in range(3)]
    stages = {n: job.node(n, edges, credits, pool=Pool(), budget=x) for n, x in enumerate(budgets)}
    owner, *workers = job.connect({OWNER: job.node(OWNER, edges, credits), **stages})

    def work(node, rng):
        for step in steps:
            total = full(step, (80_000,)) if node is owner else sum(node.receive().values())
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


def test_received_tensors_count_against_a_limit(job):
    sender, receiver = job.pair([edge()], pool=Pool(), budget=(budget := Budget(1 << 20)))
    for step, size in enumerate([1 << 16, 1 << 19, 1 << 17]):
        sender.send(step, {"t0": full(step, (size,))})
    job.threads.submit(sender.drain)
    received = receiver.receive()
    assert budget.room(*Use) == (1 << 20) - (1 << 18)
    del received
    assert budget.room(*Use) == 1 << 20
    with pytest.raises(MemoryLimitError):
        receiver.receive()
    assert set(receiver.receive()["t0"]) == {2}


def test_under_a_limit_nothing_is_queued_at_either_end(job):
    sender, receiver = job.connect(
        {n: job.node(n, [edge()], pool=Pool(), budget=Budget(8 << 20)) for n in (0, 1)}
    )
    array = full(1, (1 << 20,))
    sending = job.threads.submit(deliver, sender, 0, {"t0": array})
    with pytest.raises(TimeoutError):
        sending.result(0.1)
    receiving = job.threads.submit(receiver.receive)
    sending.result()
    array[...] = 2
    assert (receiving.result()["t0"] == 1).all()


@pytest.mark.parametrize("first", [0, 1])
def test_either_end_may_connect_first(job, first):
    nodes = {index: job.node(index, [ROWS]) for index in (0, 1)}
    routes = {index: node.address for index, node in nodes.items()}
    nodes[first].connect(routes)
    time.sleep(0.05)
    nodes[1 - first].connect(routes)
    deliver(nodes[0], 0, {"t0": full(7)})
    np.testing.assert_array_equal(nodes[1].receive()["t0"], full(7))


@on_both
def test_a_lost_connection_names_its_edge(job):
    sender, receiver = job.pair()
    deliver(sender, 0)
    receiver.receive()
    sender.close()
    with pytest.raises(EdgeError, match=r"edge 0 .* lost its connection to stage 0") as caught:
        receiver.receive()
    assert caught.value.peer == 0


@on_both
def test_an_address_where_nobody_listens_names_its_edge(job):
    receiver, gone = job.node(1, [ROWS]), job.node(0, [ROWS])
    gone.close()
    receiver.connect({0: gone.address})
    with pytest.raises(EdgeError, match=r"edge 0 .* lost its connection to stage 0"):
        receiver.receive()


def test_closing_ends_waits_and_leaves_nothing(job):
    sender, _ = job.pair()
    for step in range(8):
        sender.send(step, {"t0": full(0, (1 << 18, 3))})
    waiting = job.threads.submit(sender.drain)
    time.sleep(0.05)
    idle = job.threads.submit((last := job.pair()[1]).receive)
    time.sleep(0.05)
    for node, future in ((sender, waiting), (last, idle)):
        node.close()
        with pytest.raises(StolonError, match="closed"):
            future.result(PATIENCE)
    assert not Path(last.address.removeprefix("ipc://")).exists()


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_an_idle_receiver_sleeps(job):
    waiting = job.threads.submit(job.pair()[1].receive)
    time.sleep(0.2)
    (clock,) = (time.pthread_getcpuclockid(thread.ident) for thread in job.threads._threads)
    before = time.clock_gettime_ns(clock)
    time.sleep(0.1)
    assert time.clock_gettime_ns(clock) == before
    assert not waiting.done()


def test_the_folder_is_private_and_short_under_a_long_tmpdir(tmp_path, monkeypatch):
    (deep := tmp_path / ("é" * 60)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with ExitStack() as stack:
        job = Job(stack, is_tcp=False)
        assert stat.S_IMODE(Path(job.folder).stat().st_mode) == 0o700
        sender, receiver = job.pair()
        deliver(sender, 0)
        assert receiver.receive() is None
        assert len(os.fsencode(receiver.address)) <= len("ipc://") + 107
    assert not list(deep.iterdir())
    assert not Path(job.folder).exists()


@on_tcp
@pytest.mark.parametrize("has_key", [True, False])
def test_a_stranger_is_refused(job, has_key):
    server, address = job.network.bind(zmq.ROUTER)
    assert address.startswith("tcp://127.0.0.1:")
    refusal = zmq.EVENT_HANDSHAKE_FAILED_AUTH if has_key else zmq.EVENT_DISCONNECTED
    monitor = job.closing(job.closing(server).get_monitor_socket(refusal))
    stranger = job.closing(job.network.context.socket(zmq.DEALER))
    if has_key:
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey = zmq.curve_public(job.key.encode())
    stranger.connect(address)
    stranger.send(b"stranger")
    assert monitor.poll(PATIENCE * 1000)
    server.disable_monitor()
    job.raw_socket(zmq.DEALER, address).send(b"member")
    assert server.poll(PATIENCE * 1000)
    assert server.recv_multipart()[1] == b"member"
    assert not server.poll(50)


@pytest.mark.parametrize("interface", ["", "*", "0.0.0.0", "::"])
def test_listening_everywhere_is_refused(interface):
    with pytest.raises(InputError, match="one interface"):
        ZeroMq.tcp(interface, new_key())
