"""The wire format, and ZeroMQ's sockets."""

import os
import random
import stat
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import zmq

from stolon.core.errors import InputError, ModelError
from stolon.core.ports import Port
from stolon.distributed.transport.link import Link
from stolon.distributed.transport.mailbox import MOST_FRAME_BYTES
from stolon.distributed.transport.wire import HEADER, EdgeError, Format, MessageKind, parse
from stolon.distributed.transport.zeromq import ZeroMq, new_key
from stolon.distributed.workers.control import PIECE_BYTES, Inbox, Outbox
from stolon.program.stages import OWNER, Edge
from stolon.system.pages import PAGE
from tests.helpers.edges import NUMERIC, PATIENCE, ROWS, Job, deliver, edge, full

on_both = pytest.mark.parametrize("job", ["ipc", "tcp"], indirect=True)
on_tcp = pytest.mark.parametrize("job", ["tcp"], indirect=True)


def header(magic=b"STLN", version=3, kind=1, code=1, number=0, step=0, shape=(2, 3), nbytes=24, rank=None):
    sizes = (*shape, *[0] * (32 - len(shape)))
    rank = len(shape) if rank is None else rank
    return HEADER.pack(magic, version, kind, code, rank, number, step, nbytes, *sizes)


def signal(kind, nbytes=0, **fields):
    return header(kind=kind, code=0, shape=(), nbytes=nbytes, **fields)


def parsed(frames, edges=(ROWS,)):
    return parse([memoryview(frame) for frame in frames], {each.number: Format(each) for each in edges})


def receive_all(receiver):
    """Until its edges fail."""
    while True:
        receiver.receive()


def test_the_header_is_as_documented():
    written, data = Format(edge(7, dtype=np.int16)).encode(9, np.array([[1, 2, 3]], np.int16))
    start = "53544c4e 03 01 05 02 07000000 0900000000000000 0600000000000000 00000000"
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
    "287 bytes of headers": [header()[:-1]],
    "289 bytes of headers": [header() + b"\0"],
    "starts with b'.x80": [b"\x80\x04" + header()[2:]],
    "version 1, not 3": [header(version=1)[:100]],
    "unknown kind 9": [header(kind=9)],
    "edge 5, which is not this node's": [header(number=5)],
    "int32, where it carries float32": [header(code=6)],
    "unknown type 200": [header(code=200)],
    "33 axes": [header(rank=33)],
    r"shape \[6\], where it expects": [header(shape=(6,))],
    r"shape \[3, 2\], where it expects": [header(shape=(3, 2))],
    "over 8 GiB": [header(shape=(1 << 62, 3), nbytes=0)],
    "gives 20 bytes": [header(nbytes=20)],
    "more frames": [header(), b""],
    "without its frame": [signal(MessageKind.PIECE)],
    "unused bytes": [header(shape=(2, 3, 1), rank=2)],
    "are not zero": [header(kind=MessageKind.SKIP)],
    "step 1 in a message for step 0": [header() + header(step=1)],
    "one header of one kind for each edge": [signal(MessageKind.SKIP) * 2],
    "step 4, but had credit only for steps below 1": [header(step=4)],
    "in the wrong direction": [signal(MessageKind.CREDIT), b""],
    "its block has 0 bytes, and not 64": [header()],
    "its block ends before byte 12": [signal(MessageKind.PIECE, 8), bytes(4)],
    "cannot take 17179869184 bytes": [signal(MessageKind.REQUEST, 1 << 34)],
}


@pytest.mark.parametrize("problem", BAD_MESSAGES)
def test_a_bad_message_names_the_edge_and_allocates_nothing(job, problem):
    receiver, sender = job.receiver_and_raw_sender(admit=(admitted := []).append)
    sender.send_multipart(BAD_MESSAGES[problem])
    with pytest.raises(EdgeError, match=rf"edge 0 \('t0', from stage 0 to stage 1\).*{problem}"):
        receiver.receive()
    assert admitted == [Link.overhead]


def test_a_piece_cannot_pass_the_end_of_its_block(job):
    receiver, sender = job.receiver_and_raw_sender()
    sender.send(signal(MessageKind.REQUEST, 24))
    sender.send_multipart([signal(MessageKind.PIECE, PAGE - 3), bytes(4)])
    with pytest.raises(EdgeError, match=f"its block ends before byte {PAGE + 1}"):
        receiver.receive()


def test_an_empty_tensor_cannot_overflow_its_strides():
    with pytest.raises(EdgeError, match="over 8 GiB"):
        parsed([header(shape=(0, 1 << 40, 1 << 40), nbytes=0)], [edge()])


FUZZED = (ROWS, edge(1, dtype=np.int64), edge(2, dtype=np.bool_, shape=()))


def damaged_message(rng):
    arrays = (
        full(1, (rng.randrange(3), 3)),
        np.ones([rng.randrange(3)] * rng.randrange(4), int),
        np.array(True),
    )
    pairs = [Format(each).encode(0, array) for each, array in zip(FUZZED, arrays, strict=True)]
    frames = [bytearray(b"".join(first for first, _ in pairs))]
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
        written = [Format(x.edge).signal(x.kind, x.step, x.nbytes) for x in parts]
        for index, x in enumerate(parts):
            if x.kind == MessageKind.TENSOR:
                written[index], _ = Format(x.edge).encode(x.step, np.empty(x.shape, x.edge.port.dtype))
        assert b"".join(written) == frames[0]
    assert 3000 < refused < 4900


def test_a_live_receiver_survives_damaged_messages(job):
    rng, refused = random.Random(1), 0
    for _ in range(60):
        receiver, sender = job.receiver_and_raw_sender(FUZZED)
        sender.send(signal(MessageKind.REQUEST, PAGE))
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
def test_zeromq_drops_a_frame_that_no_sender_would_write(job):
    receiver, sender = job.receiver_and_raw_sender()
    monitor = job.closing(sender.get_monitor_socket(zmq.EVENT_DISCONNECTED))
    sender.send_multipart([signal(MessageKind.PIECE), bytes(2 * MOST_FRAME_BYTES)])
    assert monitor.poll(PATIENCE * 1000)
    sender.disable_monitor()
    job.raw_socket(zmq.PUSH, receiver.address).send(signal(MessageKind.SKIP))
    assert receiver.receive() is None


@on_both
@pytest.mark.parametrize("data", [None, b"", b"x" * PIECE_BYTES], ids=["none", "empty", "full"])
def test_a_control_message_may_be_larger_than_a_frame(job, data):
    inbox, text = Inbox(job.network), "long " * PIECE_BYTES
    job.closing(inbox.socket)
    job.closing(Outbox(job.network, inbox.address)).send("answer", data, text=text)
    assert inbox.receive(PATIENCE) == {"kind": "answer", "text": text} | (
        {} if data is None else {"data": data}
    )


def test_the_folder_is_private_and_short_under_a_long_tmpdir(tmp_path, monkeypatch):
    (deep := tmp_path / ("é" * 60)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with ExitStack() as stack:
        job = Job(stack, False, Link)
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
    server, address = job.network.bind(zmq.ROUTER, MOST_FRAME_BYTES)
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
        ZeroMq(interface, new_key())
