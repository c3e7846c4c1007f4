"""The nodes of a job, all in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import zmq

from stolon.core.ports import Port
from stolon.distributed.transport.edges import Edges
from stolon.distributed.transport.mailbox import MOST_FRAME_BYTES
from stolon.distributed.transport.zeromq import ZeroMq, new_key, private_folder, remove_folder
from stolon.program.stages import Edge

PATIENCE = 120
NUMERIC = {
    number: onnx.helper.tensor_dtype_to_np_dtype(number)
    for number in onnx.TensorProto.DataType.values()
    if number not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
}


def edge(number=0, source=0, destination=1, dtype=np.float32, shape=None):
    return Edge(number, f"t{number}", source, destination, Port(f"t{number}", np.dtype(dtype), shape))


ROWS = edge(shape=("n", 3))


def full(value, shape=(2, 3)):
    return np.full(shape, value, np.float32)


def deliver(sender, step, tensors=None):
    """With no tensors, the step is skipped."""
    sender.send(step, tensors)
    sender.drain()


class Job:
    """Whatever it opens is closed when the test ends, and its nodes if that hangs."""

    def __init__(self, stack, is_tcp, link_type):
        self._stack, self._nodes, self.key, self.link_type = stack, [], new_key(), link_type
        self.folder = private_folder()
        stack.callback(remove_folder, self.folder)
        self.network = self.closing(ZeroMq("127.0.0.1", self.key) if is_tcp else ZeroMq(self.folder))
        self.threads = stack.enter_context(ThreadPoolExecutor(8))
        watchdog = threading.Timer(PATIENCE, lambda: [node.close() for node in self._nodes])
        watchdog.start()
        stack.callback(watchdog.cancel)

    def closing(self, thing):
        self._stack.callback(thing.close)
        return thing

    def node(self, index, edges, admit=None):
        self._nodes.append(self.closing(Edges(index, edges, self.network, self.link_type, admit)))
        return self._nodes[-1]

    def connect(self, nodes):
        for node in nodes.values():
            node.connect({index: each.address for index, each in nodes.items()})
        return [*nodes.values()]

    def pair(self, edges=(ROWS,), admit=None):
        return self.connect({0: self.node(0, edges), 1: self.node(1, edges, admit)})

    def carry(self, sender, receiver, step, tensors):
        """Both ends have to listen, in case the step needs a larger block."""
        sending, received = self.threads.submit(deliver, sender, step, tensors), receiver.receive()
        sending.result()
        return received

    def raw_socket(self, kind, address):
        socket = self.closing(self.network.socket(kind, MOST_FRAME_BYTES))
        socket.connect(address)
        return socket

    def receiver_and_raw_sender(self, edges=(ROWS,), admit=None):
        credits, address = self.network.bind(zmq.PULL, MOST_FRAME_BYTES)
        self.closing(credits)
        receiver = self.node(1, edges, admit)
        receiver.connect({0: address})
        return receiver, self.raw_socket(zmq.PUSH, receiver.address)
