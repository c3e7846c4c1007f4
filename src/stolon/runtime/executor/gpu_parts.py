"""What an executable needs in order to use GPUs: their code and weights, and the ways in and out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from stolon.backends.arrays import AnyArray, assign, device_of
from stolon.backends.cpu.device import Device
from stolon.backends.gpu.device import Gpu, GpuArray
from stolon.backends.gpu.segment import GpuTable
from stolon.cache.packs import Place
from stolon.program.program import CPU, Copy, Program, Segment
from stolon.runtime.executor.gpu_segment import LinkedGpuSegment
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources


class GpuParts:
    def __init__(self, program: Program, places: Sequence[Place], resources: ModelResources) -> None:
        self._slots, self._places, self._resources = program.slots, places, resources
        self._gpus = {name: x for name, x in resources.devices.items() if isinstance(x, Gpu)}
        self._modules = {name: self._gpus[name].driver.load(code) for name, code in program.gpu_code.items()}
        self._readers: defaultdict[int, set[str]] = defaultdict(set)  # the devices that need each slot
        for step in program.steps:
            reader = self._slots[step.destination].device if isinstance(step, Copy) else CPU
            for slot in step.reads:
                self._readers[slot].add(reader)
        for slot in () if program.specialisation.body else program.output_slots:
            self._readers[slot].add(CPU)

    def link(self, step: Segment) -> LinkedGpuSegment:
        shared, gpu, weights = self._resources.shared, self._gpus[step.device], {}
        if self._resources.memory.keeps_weights:
            for slot in {slot for launch in step.launches for slot in launch.slots}:
                if (number := self._slots[slot].weight) is not None:
                    weights[slot] = shared.weight_on(gpu, self._places[number])
        link = partial(GpuTable, gpu=gpu, module=self._modules[step.device])
        table = link(step, self._slots, weights)
        return LinkedGpuSegment(table, link, gpu, shared.pool_on(gpu), shared.recorder)

    def home_of(self, position: int) -> Device:
        readers = self._readers.get(position, set())
        return self._resources.devices[next(iter(readers)) if len(readers) == 1 else CPU]

    def within_reach(self, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        """Feeds on a GPU stay there, unless the CPU reads them."""
        feeds = list(inputs)
        for slot, feed in enumerate(inputs):
            if isinstance(feed, GpuArray) and CPU in self._readers.get(slot, ()):
                feeds[slot] = np.empty(feed.shape, feed.dtype)
                assign(feeds[slot], feed)
        return feeds

    def deliver(self, result: GpuArray, given: AnyArray, is_own: bool, request: Request) -> AnyArray:
        """An output where the caller wants it. `given` is the caller's buffer, if there is one."""
        if given is not None and given.shape == result.shape:
            if device_of(given) is not result.gpu or given.address != result.address:
                assign(given, result)
            return given
        if request.on_device and is_own:
            return result
        device = result.gpu if request.on_device else self._resources.shared.host
        copy = self._resources.memory.empty(device, result.shape, result.dtype, "an output", request)
        assign(copy, result)
        return copy
