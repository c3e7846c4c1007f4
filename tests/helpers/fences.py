"""Makes a kernel's stray reads and writes show.

Inputs and outputs lie against a page that faults. Temporaries start as NaN, have guard bytes between
them, and share memory only where a kernel works in place.
"""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from stolon.backends import layout
from stolon.backends.cpu import segment
from stolon.memory.arrays import view
from stolon.memory.planner import Planner, aligned
from stolon.runtime.executor import direct, memory_policy
from stolon.runtime.executor.linked_segment import LinkedSegment

POISON = 0xFF  # NaN in every float type
GAP = 256


def forbid(address, size):
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(address, size, 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced_empty(count, dtype, at_start=False):
    """Poisoned elements, right before an inaccessible page or right after one."""
    size, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = aligned(size, page)
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = POISON
    for fence in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        forbid(address, ctypes.c_size_t(page))
    return memory[page if at_start else page + room - size :][:size].view(dtype)


def fenced(array, at_start=False):
    copy = fenced_empty(array.size, array.dtype, at_start).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def guarded_memory(at_start=False):
    size, drive, gaps = segment.SegmentTable._size, LinkedSegment.drive, {}

    def place_apart(planner, sizes):
        offsets, height = [], GAP
        for size in sizes:
            offsets.append(height)
            height += aligned(size) + GAP
        planner.gaps = np.ones(height, bool)
        for offset, size in zip(offsets, sizes, strict=True):
            planner.gaps[offset : offset + size] = False
        return offsets, height

    def note_gaps(table, symbols):
        table._forget_sizes()  # so that the planner is asked
        sized = size(table, symbols)
        gaps[sized.address] = table._planner.gaps
        return sized

    def drive_poisoned(linked, table, sized, workspace, *others):
        memory, unused = view(workspace, np.dtype(np.uint8), [sized.workspace_bytes]), gaps[sized.address]
        if len(others) > 3:  # a run that was moved here goes on
            memory[-len(unused) :][unused] = POISON
        else:
            memory[:] = POISON
        position = drive(linked, table, sized, workspace, *others)
        assert (memory[-len(unused) :][unused] == POISON).all(), "a kernel wrote between buffers"
        return position

    def empty(shape, dtype):
        if np.dtype(dtype).hasobject:
            return np.empty(shape, dtype)
        return fenced_empty(int(np.prod(shape)), dtype, at_start).reshape(shape)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "rounded", int)
        patch.setattr(segment.SegmentTable, "_size", note_gaps)
        patch.setattr(Planner, "place", place_apart)
        patch.setattr(LinkedSegment, "drive", drive_poisoned)
        for module in (direct, memory_policy):
            patch.setattr(module, "np", SimpleNamespace(**vars(np) | {"empty": empty}))
        yield
