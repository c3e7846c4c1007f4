"""An event file of TensorBoard's, with `tensorboardX`'s messages.

That library's own writer loses what is queued when the process is killed, and hangs once the disk is full.
Here each call appends its events before it returns.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from stolon.core.dtypes import F64, U8, Array
from stolon.core.errors import InputError
from stolon.system.files import writing

BINS = 64


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard hides what earlier files have from `first_step` on: steps that will be taken again."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"  # read in the order of names
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._append(Event(file_version="brain.Event:2"), start)

    def add_scalars(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        def summarise(scalars: Mapping[str, float]) -> Any:
            return Summary(value=[Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()])

        self._append(*(Event(step=step, summary=summarise(scalars)) for step, scalars in by_step.items()))

    def add_histogram(self, step: int, tag: str, array: Array) -> None:
        finite = np.isfinite(array)
        if not (values := array.reshape(-1) if finite.all() else array[finite]).size:
            return
        low, high = float(values.min()), float(values.max())
        counts, edges = np.histogram(values, np.linspace(low, high, BINS + 1))
        sums = values.sum(dtype=F64), np.einsum("i,i", values, values, dtype=F64)
        limits, buckets = edges[1:].tolist(), counts.tolist()
        histogram = summary.histogram_raw(tag, low, high, values.size, *sums, limits, buckets)
        self._append(Event(step=step, summary=histogram))

    def add_image(self, step: int, tag: str, given: Any) -> None:
        image = np.asarray(given)
        is_shaped = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
        if not (is_shaped and image.size and (image.dtype == U8 or image.dtype.kind in "bf")):
            raise InputError(
                f"the image {tag!r} must be uint8 or float, with the shape (height, width) or "
                f"(height, width, 1, 3 or 4 channels), not {image.dtype} {image.shape}"
            )
        if image.dtype != U8:
            image = np.rint(np.nan_to_num(image.astype(F64)).clip(0, 1) * 255).astype(U8)
        self._append(Event(step=step, summary=summary.image(tag, image, dataformats="HWC"[: image.ndim])))

    def _append(self, *events: Any) -> None:
        records = bytearray()
        for event in events:
            event.wall_time = time.time()
            content = event.SerializeToString()
            for part in (struct.pack("<Q", len(content)), content):
                records += part + struct.pack("<I", masked_crc32c(part))
        with writing(self._path), self._path.open("ab") as file:
            file.write(records)
