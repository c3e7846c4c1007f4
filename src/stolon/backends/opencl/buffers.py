"""OpenCL has buffers and no addresses, so an address here is a buffer's number and an offset in it."""

from itertools import count

import pyopencl as cl

from stolon.core.errors import DeviceError

OFFSET_BITS = 40
HALF_SPAN = 1 << OFFSET_BITS - 1


class Buffers:
    """It takes no lock, because a finaliser may call `release` in the middle of any other call."""

    def __init__(self) -> None:
        self._by_number: dict[int, cl.Buffer] = {}
        self._spare_numbers: list[int] = []  # used again, so that addresses always fit 64 bits
        self._new_numbers = count(1)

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
        self._spare_numbers.append(number)

    def locate(self, address: int) -> tuple[cl.Buffer, int]:
        number = (address + HALF_SPAN) >> OFFSET_BITS  # the nearest, since a kernel's offset may be negative
        try:
            return self._by_number[number], address - (number << OFFSET_BITS)
        except KeyError:
            raise DeviceError(f"{address:#x} is not an address in the device's memory") from None
