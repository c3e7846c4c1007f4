"""The on-disk cache by itself: storage, damage, eviction, permissions and racing processes."""

import errno
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import FileIO
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from stolon.cache import Cache, digests, packs
from stolon.cache.partial_file import PartialFile
from stolon.core.errors import StolonError
from tests.helpers.systems import (
    IS_WINDOWS,
    as_root,
    let_everyone_write,
    let_the_clock_tick,
    on_posix,
    open_descriptors,
)

SIZE = 16384
NOBODY = 65534


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that were read to be hashed."""
    names = []

    def recording(read_and_hash, file):
        names.append(Path(file.name).name)
        return read_and_hash(file)

    monkeypatch.setattr(digests, "_read_and_hash", partial(recording, digests._read_and_hash))
    monkeypatch.setattr(packs, "_name_of", partial(recording, packs._name_of))
    return names


@pytest.fixture
def spawn():
    """Start Python on some code, with `cache` open on a folder."""
    children = []

    def start(folder, code):
        prelude = "import os, sys, numpy as np\nfrom stolon.cache import Cache\ncache = Cache(sys.argv[1])\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(code), str(folder)]
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


def weight(value):
    return np.full(SIZE, value, np.uint8)


def store(cache, family, *arrays, payload=b"code"):
    with cache.writer(family) as writer:
        assert [writer.add(array) for array in arrays] == list(range(len(arrays)))
        return writer.commit(payload)


def digest_of(path, cache):
    with FileIO(path) as file:
        return cache.digest(file)


def weights_of(entry):
    return [place.mapped() for place in entry.places]


def entries(cache, family):
    return list(cache.newest_first(family))[::-1]


def files(cache, kind="*"):
    return sorted(cache.folder.glob(f"*.stolon-{kind}"))


def is_empty(cache):
    """Windows keeps a removed file while it is mapped, under a name that the next store takes for litter."""
    return files(cache) == (files(cache, "partial") if IS_WINDOWS else [])


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_weights_and_payload_come_back(cache):
    matrix = np.arange(35, dtype=np.float32).reshape(5, 7)
    arrays = [
        matrix,
        matrix.T,
        matrix[::-1, ::2],
        matrix.astype(ml_dtypes.bfloat16).T,
        matrix[:0],
        matrix > 3,
    ]
    arrays += [np.array(7), matrix[0, ::2], np.broadcast_to(np.float16(2), (3, 3))]
    for entry in (store(cache, "a", *arrays, payload=b"\n\0\n"), *entries(cache, "a")):
        assert entry.payload == b"\n\0\n"
        assert [stored.tobytes() for stored in weights_of(entry)] == [array.tobytes() for array in arrays]
        for stored in weights_of(entry):
            assert (stored.dtype, stored.ndim, stored.flags.writeable) == (np.uint8, 1, False)
            assert stored.ctypes.data % 64 == 0
    assert cache.info().entries == 1


def test_a_large_strided_weight_is_never_copied_whole(cache, spawn):
    child = spawn(  # `tracemalloc` sees the whole process, and so whatever earlier tests left running
        cache.folder,
        """
        import tracemalloc, stolon.cache.writer
        stolon.cache.writer._CHUNK_BYTES = 1 << 16
        array = np.arange(1 << 20, dtype=np.int32).reshape(1, -1, 2).transpose(0, 2, 1)
        tracemalloc.start()
        with cache.writer("a") as writer:
            writer.add(array)
            entry = writer.commit(b"code")
        _, peak = tracemalloc.get_traced_memory()
        print(peak / array.nbytes, entry.places[0].mapped().tobytes() == array.tobytes())
        """,
    )
    share, is_whole = child.stdout.read().split()
    assert float(share) < 1 / 4
    assert is_whole == "True"


def test_a_family_lists_its_own_variants_oldest_first(cache):
    for payload in (b"2", b"", b"1"):
        store(cache, "a", payload=payload)
    store(cache, "ab")
    assert [entry.payload for entry in entries(cache, "a")] == [b"2", b"", b"1"]


def test_the_newest_variant_is_found_without_opening_the_others(cache):
    for value in range(20):
        store(cache, "a", weight(value))
    before, found = open_descriptors(), cache.newest_first("a")
    assert [next(found).places[0].mapped()[0] for _ in range(10)] == list(range(19, 9, -1))
    assert open_descriptors() - before <= 2


def test_a_key_is_hex(cache):
    with pytest.raises(ValueError, match="hex"):
        cache.writer("../a")


def test_looking_creates_nothing(cache):
    assert (entries(cache, "a"), cache.info().bytes, cache.clear()) == ([], 0, 0)
    assert not cache.folder.exists()


def test_the_environment_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "café noir"))
    assert Cache().folder == tmp_path / "café noir"
    monkeypatch.setenv("STOLON_CACHE_DIR", "")
    assert "stolon" in Cache().folder.parts[-2:]


@on_posix
def test_a_user_without_a_home_goes_without_a_cache(monkeypatch):
    for name in ("STOLON_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    cache = Cache()
    assert cache.folder == Path(os.devnull)
    assert store(cache, "a", weight(1)).places[0].mapped()[0] == 1
    assert (entries(cache, "a"), cache.clear()) == ([], 0)


def test_equal_weights_are_stored_once(cache):
    store(cache, "a", weight(1), weight(2), weight(1))
    store(cache, "b", weight(2), weight(3), weight(1))
    assert cache.info().bytes // SIZE == 3
    assert [stored[-1] for stored in weights_of(entries(cache, "b")[0])] == [2, 3, 1]


def test_a_warm_open_hashes_no_weights_and_holds_few_descriptors(cache, hashed):
    store(cache, "a", *map(weight, range(20))).close()
    before = open_descriptors()
    (entry,) = entries(cache, "a")
    assert hashed == []
    assert open_descriptors() - before <= 2
    del entry
    assert open_descriptors() <= before


def test_variants_share_one_mapping_of_their_weights(cache):
    first, second = store(cache, "a", weight(1)), store(cache, "a", weight(2), weight(1))
    addresses = {x.places[-1].mapped().ctypes.data for x in (first, second, *entries(cache, "a"))}
    assert len(addresses) == 1


def test_a_digest_is_remembered_until_the_file_changes(cache, tmp_path, hashed):
    model = tmp_path / "model"
    model.write_bytes(b"one")
    let_the_clock_tick(model)
    assert (
        digest_of(model, cache) == digest_of(model, Cache(cache.folder)) == hashlib.sha256(b"one").hexdigest()
    )
    assert hashed == ["model"]

    flip(*files(cache, "digest"), 0)
    assert digest_of(model, cache) == hashlib.sha256(b"one").hexdigest()

    status = model.stat()
    model.write_bytes(b"two")
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_of(model, cache) == hashlib.sha256(b"two").hexdigest()


def test_the_digest_of_a_file_changed_this_instant_is_not_remembered(cache, tmp_path, hashed, monkeypatch):
    model = tmp_path / "model"
    model.write_bytes(b"one")
    monkeypatch.setattr(time, "time_ns", lambda: model.stat().st_mtime_ns + 1000)
    assert digest_of(model, cache) == digest_of(model, cache)
    assert hashed == ["model", "model"]


def test_threads_can_hash_one_open_file_where_nothing_is_remembered(tmp_path):
    content = np.random.default_rng(0).bytes(4 << 20)
    (tmp_path / "model").write_bytes(content)
    with FileIO(tmp_path / "model") as file, ThreadPoolExecutor(4) as threads:
        found = set(threads.map(Cache(Path(os.devnull)).digest, [file] * 8))
        assert found == {hashlib.sha256(content).hexdigest()}
        assert file.tell() == 0 or IS_WINDOWS  # where no fork shares it


def test_any_flipped_byte_of_an_entry_is_noticed(cache):
    store(cache, "a", weight(1))
    (path,) = files(cache, "entry")
    sound = path.read_bytes()
    for position in range(len(sound)):
        path.write_bytes(sound)
        flip(path, position)
        assert entries(cache, "a") == []
        assert not path.exists()


DAMAGE = {
    "first byte": lambda path: flip(path, 0),
    "index": lambda path: flip(path, path.stat().st_size - 10),
    "last byte": lambda path: flip(path, path.stat().st_size - 1),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
    "writable by all": let_everyone_write,
}


@pytest.mark.parametrize("kind", ["entry", "pack"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_dropped_and_can_be_rebuilt(cache, kind, damage):
    store(cache, "a", weight(1))
    DAMAGE[damage](*files(cache, kind))
    assert entries(cache, "a") == []
    assert files(cache, "entry") == []
    store(cache, "a", weight(1))
    assert (entries(cache, "a")[0].places[0].mapped() == 1).all()


@pytest.mark.parametrize("damage", DAMAGE)
def test_weights_are_not_borrowed_from_a_damaged_pack(cache, damage):
    store(cache, "a", weight(1), weight(2))
    DAMAGE[damage](*files(cache, "pack"))
    assert (store(cache, "b", weight(1), weight(2)).places[0].mapped() == 1).all()
    assert [stored.sum() for stored in weights_of(entries(cache, "b")[0])] == [SIZE, 2 * SIZE]


def test_an_abandoned_writer_leaves_nothing(cache):
    with cache.writer("a") as writer:
        writer.add(weight(1))
    with pytest.raises(KeyError), cache.writer("a") as writer:
        raise KeyError(writer.add(weight(1)))
    assert files(cache) == []


@pytest.mark.parametrize(
    ("owner", "step"), [(PartialFile, "write"), (PartialFile, "publish"), (packs, "flush")]
)
def test_a_full_disk_is_a_clear_error_that_leaves_nothing(cache, monkeypatch, owner, step):
    original = getattr(owner, step)

    def full_when_storing_the_entry(*arguments):
        if owner is packs or str(arguments[-1]).endswith(("code'", "entry")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(*arguments)

    monkeypatch.setattr(owner, step, full_when_storing_the_entry)
    with pytest.raises(StolonError, match=r"No space left.*STOLON_CACHE_DIR"):
        store(cache, "a", weight(1))
    assert is_empty(cache)


@on_posix
def test_a_write_cut_short_is_a_clear_error_that_leaves_nothing(cache, spawn):
    child = spawn(
        cache.folder,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            cache.writer("a").__enter__().add(np.ones(1000))
        except Exception as error:
            print(type(error).__name__)
        """,
    )
    assert child.stdout.read() == "StolonError\n"
    assert files(cache) == []


def test_the_least_recently_used_entry_is_evicted(cache):
    cache.limit = SIZE * 5 // 2
    store(cache, "a", weight(1))
    store(cache, "b", weight(2))
    entries(cache, "a")
    store(cache, "c", weight(3))
    assert [len(entries(cache, family)) for family in "abc"] == [1, 0, 1]
    assert cache.info().bytes <= cache.limit


def test_a_family_keeps_its_newest_variants_and_those_in_use(cache, monkeypatch):
    monkeypatch.setattr("stolon.cache.eviction.MOST_VARIANTS", 2)
    store(cache, "b", weight(9))
    held = store(cache, "a", weight(0), payload=b"0")
    for value in range(1, 6):
        store(cache, "a", weight(value), payload=b"%d" % value)
    assert [entry.payload for entry in entries(cache, "a")] == [held.payload, b"4", b"5"]
    assert len(files(cache, "pack")) == len(files(cache, "entry")) == 4


def test_an_entry_in_use_is_kept_with_the_weights_that_it_borrows(cache):
    cache.limit = 0
    store(cache, "a", weight(1))
    held = store(cache, "b", weight(1), weight(2))
    store(cache, "c", weight(3))
    cache.clear()
    assert [len(entries(cache, family)) for family in "abc"] == [0, 1, 0]

    held.close()
    held.close()
    assert cache.info().bytes == cache.clear() > 2 * SIZE
    assert is_empty(cache)
    assert [stored.sum() for stored in weights_of(held)] == [SIZE, 2 * SIZE]
    del held
    cache.clear()
    assert files(cache) == []


def test_clearing_spares_a_writer_at_work(cache):
    store(cache, "a", weight(1))
    with cache.writer("b") as writer:
        writer.add(weight(1))
        writer.add(weight(2))
        cache.clear()
        writer.commit(b"")
    assert [stored[0] for stored in weights_of(entries(cache, "b")[0])] == [1, 2]


def test_clearing_spares_the_users_own_files(cache):
    store(cache, "a", weight(1))
    theirs = {cache.folder / name for name in ("notes.txt", "cafe.lock", "abc.pack")}
    for path in theirs:
        path.touch()
    cache.clear()
    assert set(cache.folder.iterdir()) == theirs


def test_memos_unused_for_months_are_removed(cache):
    store(cache, "a", weight(1))
    (memo,) = files(cache, "digest")
    os.utime(memo, (0, 0))
    store(cache, "b")
    assert not memo.exists()


@on_posix
def test_the_cache_is_private(cache):
    store(cache, "a", weight(1))
    assert cache.folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in files(cache)} == {0o600}


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(let_everyone_write, id="mode"),
        pytest.param(lambda path: os.chown(path, NOBODY, NOBODY), id="owner", marks=as_root),
        pytest.param(lambda path: (os.chown(path, 0, NOBODY), path.chmod(0o770)), id="group", marks=as_root),
    ],
)
def test_a_folder_that_others_can_write_is_not_used(cache, expose):
    store(cache, "a", weight(1))
    before = files(cache)
    expose(cache.folder)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert entries(cache, "a") == []
    assert store(cache, "b", weight(2)).places[0].mapped()[0] == 2
    assert files(cache) == before


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_cache_that_cannot_exist_still_gives_working_entries(tmp_path, monkeypatch, has_temporary_folder):
    blocker = tmp_path / "file"
    blocker.touch()
    if not has_temporary_folder:
        if sys.platform != "linux":
            pytest.skip("needs memfd_create")
        monkeypatch.setattr("stolon.system.nameless.SPARE_FOLDERS", [str(blocker)])
    cache = Cache(blocker / "cache")
    with cache.compiling("a"):
        entry = store(cache, "a", weight(1))
    assert (entry.payload, entry.places[0].mapped().sum()) == (b"code", SIZE)
    assert digest_of(blocker, cache) == hashlib.sha256().hexdigest()
    assert (entries(cache, "a"), cache.clear()) == ([], 0)


@as_root
def test_a_copy_of_roots_cache_serves_another_user_read_only(cache, spawn):
    store(cache, "a", weight(1))
    with tempfile.TemporaryDirectory() as image:  # Unlike `tmp_path`, another user can reach this.
        shutil.copytree(cache.folder, image, dirs_exist_ok=True)
        subprocess.run(["chmod", "-R", "a+rX", image], check=True)
        child = spawn(
            image,
            f"""
            import tempfile, xxhash  # Python itself may be installed where only root can read.
            os.setuid({NOBODY})
            with cache.compiling("b"), cache.writer("b") as writer:
                writer.add(np.full({SIZE}, 1, np.uint8))
                writer.add(np.full({SIZE}, 2, np.uint8))
                places = writer.commit(b"").places
            print(cache.clear(), *(x.mapped()[0] for x in next(cache.newest_first("a")).places + places))
            """,
        )
        assert child.stdout.read() == "0 1 1 2\n"
        assert len(files(Cache(image))) == len(files(cache))


def test_racing_processes_compile_once(cache, spawn):
    code = """
        print(flush=True)
        input()
        with cache.compiling("a"):
            if not any(cache.newest_first("a")):
                with cache.writer("a") as writer:
                    writer.add(np.ones(1 << 20, np.uint8))
                    writer.commit(str(os.getpid()).encode())
        print([entry.payload.decode() for entry in cache.newest_first("a")])
        """
    children = [spawn(cache.folder, code) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    (seen,) = {child.stdout.read() for child in children}
    assert seen in {f"['{child.pid}']\n" for child in children}


def test_a_killed_writer_frees_its_lock_and_its_litter_is_removed(cache, spawn):
    child = spawn(
        cache.folder,
        """
        with cache.compiling("a"), cache.writer("a") as writer:
            print(writer.add(np.ones(100)), flush=True)
            input()
        """,
    )
    child.stdout.readline()

    def compile_it():
        with cache.compiling("a"):
            store(cache, "a", weight(1))

    waiter = threading.Thread(target=compile_it, daemon=True)
    waiter.start()
    waiter.join(0.1)
    assert waiter.is_alive()
    assert len(files(cache, "partial")) == 1
    child.kill()
    child.wait()
    waiter.join(30)
    assert len(entries(cache, "a")) == 1
    store(cache, "b")  # A dying process drops its locks one by one, so the first commit may miss the file.
    assert files(cache, "partial") == files(cache, "lock") == []


def test_the_pack_of_a_writer_that_died_before_its_entry_is_removed(cache, spawn):
    child = spawn(
        cache.folder,
        """
        from stolon.cache.partial_file import PartialFile
        publish = PartialFile.publish
        PartialFile.publish = lambda file, path: (publish(file, path), os._exit(0))
        with cache.writer("a") as writer:
            writer.add(np.ones(1000))
            writer.commit(b"")
        """,
    )
    child.wait()
    assert len(files(cache, "pack")) == 1
    store(cache, "b")
    assert files(cache) == files(cache, "entry")


def test_threads_that_write_read_and_clear_at_once_never_lose_an_entry_in_use(cache):
    cache.limit = 2 * SIZE
    seen = []

    def churn(family):
        for value in range(15):
            held = store(cache, family, weight(value), weight(value + 1), payload=bytes([value]))
            cache.clear()
            newest = entries(cache, family)[-1:]
            seen.append(
                [(entry.payload[0], entry.places[1].mapped()[0] - 1) for entry in newest] == [(value, value)]
            )
            held.close()

    threads = [threading.Thread(target=churn, args=(family,)) for family in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True] * 60
