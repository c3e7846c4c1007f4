"""Makes a kernel's stray reads and writes show.

Inputs and outputs lie against a page that faults. Temporaries never share memory, start as NaN, and have
guard bytes between them.
"""

import ctypes
import mmap
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from stolon.backends.cpu import segment
from stolon.memory.planner import Planner, aligned
from stolon.memory.workspaces import Workspaces
from stolon.runtime import executable

POISON = 0xFF  # NaN in every float type
GAP = 256


def fenced_empty(count, dtype, at_start=False):
    """Poisoned elements, right before an inaccessible page or right after one."""
    size, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = aligned(size, page)
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = POISON
    for fence in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return memory[page if at_start else page + room - size :][:size].view(dtype)


def fenced(array, at_start=False):
    copy = fenced_empty(array.size, array.dtype, at_start).reshape(array.shape)
    copy[...] = array
    return copy


@contextmanager
def guarded_memory(at_start=False):
    sized, take, give_back = segment.SegmentTable.sized, Workspaces.take, Workspaces.give_back
    now = SimpleNamespace()

    def place_apart(planner, sizes):
        offsets, height = [], GAP
        for size in sizes:
            offsets.append(height)
            height += aligned(size) + GAP
        planner.gaps = np.ones(height, bool)
        for offset, size in zip(offsets, sizes, strict=True):
            planner.gaps[offset : offset + size] = False
        return offsets, height

    def note_segment(table, facts):
        result = sized(table, facts)
        now.gaps = table._planner.gaps
        return result

    def take_poisoned(workspaces, size):
        workspace = take(workspaces, size)
        now.bytes = np.frombuffer((ctypes.c_char * size).from_address(workspace.address), np.uint8)
        now.bytes[:] = POISON
        return workspace

    def check_gaps(workspaces, workspace):
        assert (now.bytes[-len(now.gaps) :][now.gaps] == POISON).all(), "a kernel wrote between buffers"
        give_back(workspaces, workspace)

    numpy = SimpleNamespace(**vars(np) | {"empty": lambda count, dtype: fenced_empty(count, dtype, at_start)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "KEPT_PLANS", 1)  # so that the plan in use is the latest
        patch.setattr(segment, "rounded", int)
        patch.setattr(segment.SegmentTable, "sized", note_segment)
        patch.setattr(Planner, "place", place_apart)
        patch.setattr(Workspaces, "take", take_poisoned)
        patch.setattr(Workspaces, "give_back", check_gaps)
        patch.setattr(executable, "np", numpy)
        yield
