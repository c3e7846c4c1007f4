"""Tensors on CUDA devices, to and from another library, with no copy through the host."""

import gc
from contextlib import closing
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import stolon
from stolon.backends.cuda import dlpack
from stolon.backends.gpu.device import GpuArray
from stolon.runtime.calls.tensor import memory_of
from tests.backends.rig import Rig


@pytest.fixture(params=["cuda"])
def rig(request):
    """Its queue stands for another library's stream."""
    with closing(Rig(request.param)) as rig:
        yield rig


class Foreign:
    """A producer, which makes the consumer's stream wait for its own."""

    def __init__(self, rig, address, dtype, shape):
        self._rig, self._array = rig, GpuArray(stolon.device("cuda"), None, address, np.dtype(dtype), shape)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        from cuda.bindings import driver as cu

        with (written := self._rig.queue.mark())._context:
            assert not cu.cuStreamWaitEvent(stream, written._event, 0)[0]
        return dlpack.export(self._array, None)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize(("dtype", "code"), [(np.int64, 0), (np.float32, 2), (ml_dtypes.bfloat16, 4)])
def test_a_capsule_describes_the_devices_own_memory(rig, dtype, code, max_version):
    tensor = stolon.tensor(np.ones((2, 3), dtype), "cuda")
    header = dlpack._Header.of(capsule := tensor.__dlpack__(stream=1, max_version=max_version))
    assert (header.data, header.rank, header.code) == (tensor._memory.address, 2, code)
    assert tensor.__dlpack_device__() == (header.device, header.index) == (2, 0)
    del capsule


def test_memory_outlives_its_capsule_until_the_consumers_kernels_have_ended(rig):
    gc.collect()
    device, result = stolon.device("cuda"), rig.put(np.array([0]))
    before = device.memory_stats().used
    header = dlpack._Header.of(capsule := stolon.tensor(np.array([7]), device).__dlpack__(stream=1))
    rig.add(result, header.data, 1)
    assert device.memory_stats().used > before
    del capsule
    assert device.memory_stats().used == before
    assert stolon.tensor(np.array([99]), device).numpy() == 99  # which takes the same block
    assert rig.get(result, 1) == [8]


def test_foreign_memory_is_read_in_place_and_after_its_stream(rig):
    x = rig.put(np.array([1, 2]))
    rig.add(x, x, 10, threads=2)
    foreign = Foreign(rig, x, np.int64, (2, 1))
    assert (memory := memory_of(foreign)).address == x
    assert np.asarray(memory).tolist() == stolon.tensor(foreign, "cuda").numpy().tolist() == [[11], [12]]
    assert memory_of(Foreign(rig, x, ml_dtypes.bfloat16, (8,))).dtype == ml_dtypes.bfloat16


def test_the_host_gets_a_copy_only_if_it_asks(rig):
    tensor = stolon.tensor(np.arange(3), "cuda")
    assert np.from_dlpack(tensor, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(tensor, device="cpu", copy=False)
    header = dlpack._Header.of(capsule := tensor.__dlpack__(copy=True))
    assert header.data != tensor._memory.address
    del capsule


@pytest.mark.parametrize("kind", ["cuda"])
def test_pytorch_shares_memory_in_both_directions(kind):
    if not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    ours = stolon.tensor(np.arange(6, dtype=np.float32).reshape(2, 3), kind)
    assert (theirs := torch.from_dlpack(ours)).data_ptr() == ours._memory.address  # noqa: RUF018
    assert stolon.tensor(theirs * 2, kind).numpy().tolist() == [[0, 2, 4], [6, 8, 10]]
    with pytest.raises(stolon.InputError, match="contiguous"):
        stolon.tensor(theirs.T, kind)


@pytest.mark.parametrize("device_code", [lambda: (2, 99), lambda: 1 / 0], ids=["an absent GPU", "an error"])
def test_what_cannot_be_borrowed_goes_through_numpy(device_code):
    foreign = SimpleNamespace(__dlpack_device__=device_code, __array__=lambda *_, **__: np.arange(3))
    assert stolon.tensor(foreign).numpy().tolist() == [0, 1, 2]
