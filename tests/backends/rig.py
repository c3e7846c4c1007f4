"""A driver with a queue and one kernel, and arrays to and from its device."""

import os

import numpy as np
import pytest

from stolon import DeviceError
from stolon.backends.discovery import drivers
from stolon.backends.gpu.driver import DeviceAddress
from stolon.codegen.gpu import nvrtc

OPENCL = b"""
kernel void add(global char *y, long y_offset, global char *x, long x_offset, long amount) {
    1 == 2;  // for a warning
    size_t i = get_global_id(0);
    ((global long *)(y + y_offset))[i] = ((global long *)(x + x_offset))[i] + amount;
}"""
CUDA = """
extern "C" __global__ void add(long long *y, const long long *x, long long amount) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] + amount;
}"""


def first_driver(kind):
    try:
        return drivers(kind)[0]
    except DeviceError as error:
        if os.environ.get(f"STOLON_REQUIRE_{kind.upper()}"):
            raise
        pytest.skip(str(error))


def code_for(driver):
    return OPENCL if driver.target.dialect == "opencl" else nvrtc.cubin(CUDA, driver.target.architecture)


class Rig:
    def __init__(self, kind):
        self.driver = first_driver(kind)
        self.queue = self.driver.queue(0)
        self.module = self.driver.load(code_for(self.driver))
        self._addresses = []

    def close(self):
        self.queue.mark().synchronize()
        for address in self._addresses:
            self.driver.free(address)

    def has_passed(self, mark):
        """Asks the device, and does not wait for it."""
        if self.driver.target.dialect == "opencl":
            from pyopencl import command_execution_status

            if mark._event.command_execution_status > command_execution_status.COMPLETE:
                return False
            mark.synchronize()  # raises if it failed; and only a wait makes downloads visible
            return True
        from cuda.bindings import driver as cu

        with mark._context:
            (status,) = cu.cuEventQuery(mark._event)
        assert status in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY)
        return status == cu.CUresult.CUDA_SUCCESS

    def put(self, array):
        address = self.driver.allocate(array.nbytes, 64)
        self._addresses.append(address)
        host = self.driver.pinned(array.nbytes)
        host.view(array.dtype)[:] = array.ravel()
        self.queue.upload(address, host)
        self.queue.mark().synchronize()
        return address

    def get(self, address, count, dtype=np.int64):
        host = self.driver.pinned(count * np.dtype(dtype).itemsize)
        self.queue.download(host, address)
        self.queue.mark().synchronize()
        return host.view(dtype).tolist()

    def add(self, y, x, amount, groups=1, threads=1):
        self.queue.launch(self.module, "add", groups, threads, [DeviceAddress(y), DeviceAddress(x), amount])
