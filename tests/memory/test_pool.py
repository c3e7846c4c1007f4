import multiprocessing
import os
import weakref
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import stolon
from stolon.memory.arrays import view
from stolon.memory.free_list import FreeList
from stolon.memory.pool import Block, Pool
from tests.helpers.runtime import HANG, Ledger
from tests.helpers.systems import forks

SIZES = st.integers(0, 300) | st.integers(0, 40_000) | st.just(3 << 20)


def bytes_of(block):
    return view(block.address, np.dtype(np.uint8), [block.size])


class PoolMachine(RuleBasedStateMachine):
    """Every block is filled with a mark of its own, which must last until the pool has it back."""

    allocator = staticmethod(lambda: None)

    def __init__(self):
        super().__init__()
        self.source = self.allocator()
        self.pool, self.serial = Pool(self.source), 0
        self.marks, self.is_persistent = {}, weakref.WeakKeyDictionary()

    def pick(self, data):
        return self.mine()[data.draw(st.sampled_from(range(len(self.marks))))]

    def mine(self):
        return list(self.marks)

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=3), persistent=st.booleans())
    def allocate(self, sizes, persistent):
        self.pool.stats()
        spans = list(self.pool._regions._persistent if persistent else self.pool._regions._common)
        blocks = self.pool.allocate_together(sizes, "a test", persistent=persistent)
        assert all(a.address + a.size == b.address for a, b in pairwise(blocks))
        if fitting := [span for span in spans if span.size >= sum(block.size for block in blocks)]:
            assert blocks[0].address == min(fitting).address
        for block, size in zip(blocks, sizes, strict=True):
            assert block.address % 64 == 0
            assert size <= block.size <= size + 64
            self.serial += 1
            bytes_of(block)[:] = self.marks[block] = self.serial % 254 + 1
            self.is_persistent[block] = persistent

    @precondition(mine)
    @rule(data=st.data(), as_spare=st.booleans())
    def free(self, data, as_spare):
        del self.marks[block := self.pick(data)]
        (self.pool.leave_spare if as_spare else self.pool.free)(block)
        with pytest.raises(stolon.DeviceError, match="freed already"):
            self.pool.free(block)

    @precondition(mine)
    @rule(data=st.data())
    def free_keeping_parts(self, data):
        block = self.pick(data)
        cuts = sorted(data.draw(st.sets(st.integers(0, block.size // 64), max_size=4)))
        parts = [(64 * a, 64 * (b - a)) for a, b in zip(cuts[::2], cuts[1::2], strict=False)]
        kept, mark = self.pool.free(block, parts), self.marks.pop(block)
        assert [(x.address - block.address, x.size) for x in kept] == parts
        self.marks |= dict.fromkeys(kept, mark)
        self.is_persistent |= dict.fromkeys(kept, self.is_persistent[block])

    @precondition(mine)
    @rule(data=st.data())
    def drop(self, data):
        del self.marks[self.pick(data)]

    @rule()
    def trim(self):
        self.pool.trim()
        assert set(self.pool._regions._by_address) == {block.region for block in self.marks}

    @rule()
    def reset_peaks(self):
        self.pool.reset_peaks()
        stats = self.pool.stats()
        assert (stats.peak_used, stats.peak_reserved) == (stats.used, stats.reserved)

    @invariant()
    def blocks_keep_their_contents(self):
        assert all((bytes_of(block)[::64] == mark).all() for block, mark in self.marks.items())

    @invariant()
    def statistics_add_up(self):
        stats = self.pool.stats()
        assert (stats.used, stats.blocks) == (sum(block.size for block in self.marks), len(self.marks))
        assert stats.reserved == sum(region.size for region in self.pool._regions._by_address.values())
        assert min(stats.idle, stats.released) >= 0
        assert stats.used <= stats.peak_used
        assert stats.used + stats.idle + stats.released == stats.reserved <= stats.peak_reserved

    @invariant()
    def blocks_and_merged_spans_tile_each_region(self):
        self.pool.stats()
        for address, region in self.pool._regions._by_address.items():
            blocks = [block for block in self.marks if block.region == address]
            assert all(
                self.is_persistent[x] == (region.free is self.pool._regions._persistent) for x in blocks
            )
            spans = [span for span in region.free if span.region == address]
            parts = sorted((x.address, x.address + x.size, x in spans) for x in (*blocks, *spans))
            assert (parts[0][0], parts[-1][1]) == (address, address + region.size)
            assert all(a[1] == b[0] and not (a[2] and b[2]) for a, b in pairwise(parts))

    def teardown(self):
        self.pool.close()
        self.marks.clear()
        assert not self.source
        assert not self.pool._regions._by_address


class LedgerMachine(PoolMachine):
    allocator = Ledger


TestWithPages, TestWithAnAllocator = PoolMachine.TestCase, LedgerMachine.TestCase
TestWithPages.settings = TestWithAnAllocator.settings = settings(
    max_examples=30, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


def test_a_bad_free_raises_and_changes_nothing():
    pool = Pool()
    block = pool.allocate(256, "a test")
    with pytest.raises(stolon.DeviceError, match="not this pool's"):
        pool.free(Block(block.address, block.size, block.region))
    for keep in [(8, 64)], [(192, 128)], [(0, 128), (64, 64)]:
        with pytest.raises(stolon.DeviceError, match="cannot keep"):
            pool.free(block, keep)
    assert pool.stats().used == 256


def test_running_out_names_the_owner_the_request_and_the_state():
    pool = Pool(Ledger(limit=4096))
    _kept = pool.allocate(1024, "a test")
    with pytest.raises(stolon.MemoryLimitError, match=r"8,192 bytes .* Conv.* 1,024 bytes used") as caught:
        pool.allocate(8192, "Conv")
    assert caught.value.needed_bytes == 1024 + 8192


def test_a_misaligned_allocator_is_refused():
    class Crooked(Ledger):
        def allocate(self, nbytes, alignment):
            return super().allocate(nbytes + 8, alignment) + 8

        def free(self, address):
            super().free(address - 8)

    with pytest.raises(stolon.DeviceError, match="not aligned"):
        Pool(ledger := Crooked()).allocate(64, "a test")
    assert not ledger.lent


def test_trim_gives_back_the_idle_pages_around_a_block():
    pool = Pool()
    large, small = pool.allocate_together([1 << 20, 64], "a test")
    bytes_of(large)[:] = bytes_of(small)[:] = 7
    pool.free(large)
    pool.trim()
    assert pool.stats().released >= 1 << 20
    assert not bytes_of(large).any()
    assert (bytes_of(small) == 7).all()


def test_a_block_is_reused_only_once_nobody_refers_to_it():
    pool = Pool()
    block = pool.allocate(64, "a test")
    address = block.address
    assert pool.allocate(64, "a test").address != address
    del block
    assert pool.allocate(64, "a test").address == address


def test_a_closed_pool_frees_what_came_while_it_was_locked():
    pool = Pool(ledger := Ledger())
    block = pool.allocate(64, "a test")
    pool.close()
    with pool._settled():
        del block
        pool.close()  # as a finaliser might, on the thread that has the lock
    assert not ledger.lent


def test_an_interruption_leaves_the_pool_whole(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pool = Pool()
    first = pool.allocate(64, "a test")
    with monkeypatch.context() as patch:
        patch.setattr(FreeList, "remove_best_fit", lambda free, _: interrupt(free.remove(next(iter(free)))))
        with pytest.raises(KeyboardInterrupt):
            pool.allocate(64, "a test")
    assert pool.allocate(64, "a test").address == first.address + 64


@forks
def test_a_child_that_is_forked_during_a_change_can_allocate():
    pool = Pool()
    first = pool.allocate(64, "a test")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(pool.allocate(64, "a test").address != first.address + 64), daemon=True
    )
    with pool._settled():
        pool._regions._common.clear()
        child.start()
    child.join(HANG)
    assert child.exitcode == 0
