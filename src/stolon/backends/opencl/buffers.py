"""OpenCL has buffers and no addresses, so an address here is a buffer's number and an offset in it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count

import pyopencl as cl

from stolon.core.errors import DeviceError

OFFSET_BITS = 40
HALF_SPAN = 1 << OFFSET_BITS - 1


class Buffers:
    """`release` takes no lock, because a finaliser may call it in the middle of any other call."""

    def __init__(self) -> None:
        self._by_number: dict[int, cl.Buffer] = {}
        self._spare_numbers: list[int] = []  # used again, so that addresses always fit 64 bits
        self._new_numbers = count(1)
        self._last_users: dict[int, cl.CommandQueue] = {}
        self._enqueuing = threading.Lock()

    def add(self, buffer: cl.Buffer) -> int:
        try:
            number = self._spare_numbers.pop()
        except IndexError:
            number = next(self._new_numbers)
        self._by_number[number] = buffer
        return number << OFFSET_BITS

    def release(self, address: int) -> None:
        number = address >> OFFSET_BITS
        self._by_number.pop(number).release()
        self._last_users.pop(number, None)
        self._spare_numbers.append(number)

    @contextmanager
    def in_turn(self, queue: cl.CommandQueue, addresses: Iterable[int]) -> Iterator[None]:
        """What is enqueued in here comes after the other queues' work on the same buffers.

        A buffer holds many tensors, and OpenCL leaves it undefined if two queues change even different parts.
        """
        with self._enqueuing:
            for number in map(_number_of, addresses):
                if (other := self._last_users.get(number, queue)) is not queue:
                    done = cl.enqueue_marker(other)
                    other.flush()
                    cl.enqueue_barrier(queue, wait_for=[done])
                self._last_users[number] = queue
            yield

    def locate(self, address: int) -> tuple[cl.Buffer, int]:
        number = _number_of(address)
        try:
            return self._by_number[number], address - (number << OFFSET_BITS)
        except KeyError:
            raise DeviceError(f"{address:#x} is not an address in the device's memory") from None


def _number_of(address: int) -> int:
    return (address + HALF_SPAN) >> OFFSET_BITS  # the nearest, since a kernel's offset may be negative
