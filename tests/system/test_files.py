"""Files and memory behave alike on every system."""

import ctypes
import os

import pytest

from stolon.system import file_access, file_io, nameless
from stolon.system.files import replacing
from stolon.system.pages import PAGE, BareMapping, Pages
from tests.helpers.systems import let_everyone_write


def contents(file):
    return b"".join(map(bytes, file_io.chunks(file.fileno())))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "naïve 模型").write_bytes(b"old")
    return path


def test_an_open_and_mapped_file_can_be_replaced(path):
    with file_access.open_file(path) as file:
        mapping = BareMapping(file.fileno())
        with replacing(path) as temporary:
            temporary.write_bytes(b"new")
        assert (path.read_bytes(), contents(file)) == (b"new", b"old")
        assert ctypes.string_at(mapping.address, 3) == b"old"


def test_the_name_of_a_removed_file_is_free_at_once(path):
    with file_access.open_file(path) as file:
        file_access.remove(path)
        path.write_bytes(b"new")
        assert contents(file) == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_shared_locks_keep_out_only_an_exclusive_one(path):
    with file_access.open_locked(path, "r", shared=True), file_access.open_locked(path, "r", shared=True):
        with pytest.raises(BlockingIOError):
            file_access.open_locked(path, "r+")
        path.write_bytes(b"new")  # a lock is only advice
    with file_access.open_locked(path, "r+"), pytest.raises(BlockingIOError):
        file_access.open_locked(path, "r", shared=True)


def test_a_nameless_file_is_written_beyond_four_gibibytes_and_leaves_nothing(tmp_path):
    with nameless.on_disk(tmp_path) as file:
        file_io.grow_sparsely(file.fileno(), 5 << 30)
        file_io.write_at(file.fileno(), memoryview(b"far"), (4 << 30) + 1)
        for offset, expected in ((0, b"\0\0\0\0"), (4 << 30, b"\0far")):
            file_io.read_at(file.fileno(), memoryview(found := bytearray(4)), offset)
            assert found == expected
        with pytest.raises(OSError, match="cut short"):
            file_io.read_at(file.fileno(), memoryview(found), (5 << 30) - 1)
    assert list(tmp_path.iterdir()) == []


def test_a_reader_can_set_the_time(path):
    with file_access.open_file(path) as file:
        file_io.set_mtime(file.fileno(), 10**18 + 500)
        assert os.fstat(file.fileno()).st_mtime_ns == path.stat().st_mtime_ns == 10**18 + 500


def test_a_file_is_trusted_until_everyone_can_write_to_it(tmp_path):
    with file_access.open_file(path := tmp_path / "code", "x+") as file:
        assert not any(map(file_access.others_can_write, [path, file.fileno()]))
        let_everyone_write(path)
        assert file_access.others_can_write(path)
        assert file_access.others_can_write(file.fileno())


def test_released_pages_come_back_as_zeros():
    pages = Pages()
    ctypes.memset(address := pages.allocate(3 * PAGE, 64), 1, 3 * PAGE)
    pages.release(address + PAGE, PAGE)
    assert ctypes.string_at(address, 3 * PAGE) == b"\1" * PAGE + b"\0" * PAGE + b"\1" * PAGE
    pages.free(address)


@pytest.mark.parametrize("nbytes", [1 << 60, (1 << 64) + PAGE])
def test_too_much_memory_is_refused(nbytes):
    with pytest.raises(MemoryError):
        Pages().allocate(nbytes, 64)
