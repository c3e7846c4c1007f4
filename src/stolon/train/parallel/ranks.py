"""The processes that `mpiexec` started, and how they stay in step.

Ranks meet before anything else that they do together, and every meeting is the same collective. So a rank
that has failed, or is about to exit, can say so at whichever meeting the others come to next.
"""

import atexit
import faulthandler
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from stolon.core.dtypes import F64, U8, Array
from stolon.core.errors import InputError, StolonError
from stolon.system.cores import affinity, available_cores
from stolon.system.extras import pip_install
from stolon.system.threads import yield_core

FIGURES = 4  # that each rank may bring to a meeting
LAST_WORDS_SECONDS = 3  # a failed script waits this long for the others to hear of it, and then kills them
JOIN_SECONDS = 600
SPIN_SECONDS = 0.1
PIECE_BYTES = 1 << 28  # older MPIs count in 32 bits

_NOTE = np.dtype([("figures", F64, FIGURES), ("activity", "S104"), ("failure", "S896")])
_EXIT = "exiting"
_STDERR = 2


class Ranks:
    """There is one for a process, as there is one MPI."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._comm, self._process = mpi, mpi.COMM_WORLD.Dup(), os.getpid()
        self.rank: int = self._comm.Get_rank()
        self.count: int = self._comm.Get_size()
        self.cores = max(1, available_cores() // self._sharing_cores())
        self._open: list[Any] = []  # requests, which keep their buffers alive
        self._heard: BaseException | None = None  # the last error that all know of
        atexit.register(self._leave)

    def meet(self, activity: str, *figures: float) -> Array:
        """Returns the figures, with a row for each rank. Raises if any has failed or is at something else."""
        notes = self._exchange(activity, figures)
        if trouble := _trouble(notes, self.rank):
            self._heard = StolonError(trouble)
            raise self._heard
        table: Array = notes["figures"][:, : len(figures)]
        return table

    def agree(self, activity: str, options: Mapping[str, object]) -> None:
        own = {name: repr(value) for name, value in options.items()}
        self.meet(activity)
        first = self.broadcast_json(own)
        for name, value in own.items():
            if (other := first.get(name)) != value:
                detail = "more than its trained weights differs"
                if name != "model":
                    detail = f"rank 0 has {other}, and rank {self.rank} has {value}"
                raise InputError(f"the ranks must have the same {name}, but {detail}")
        self.meet(activity)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block is raised on the other ranks too, at their next meeting."""
        try:
            yield
        except BaseException as error:
            if error is not self._heard:
                self._heard = error
                self._exchange("", failure=error)
            raise

    def broadcast(self, array: Array) -> None:
        """Overwrite a dense array with rank 0's."""
        raw = array.reshape(-1).view(U8)
        for start in range(0, len(raw), PIECE_BYTES):
            self.wait(self._opened(self._comm.Ibcast(raw[start : start + PIECE_BYTES])))

    def broadcast_json(self, value: object) -> Any:
        text = np.frombuffer(json.dumps(value).encode(), U8)
        self.broadcast(length := np.array([len(text)]))
        self.broadcast(text := np.resize(text, length))
        return json.loads(text.tobytes())

    def start_sum(self, array: Array) -> Any:
        """Begin to replace an array by the sum of all ranks'."""
        return self._opened(self._comm.Iallreduce(self._mpi.IN_PLACE, array))

    def is_done(self, request: Any) -> bool:
        """Asking is also what moves MPI's transfers on."""
        if done := bool(request.Test()):
            self._open = [other for other in self._open if other is not request]
        return done

    def wait(self, request: Any, patience: float = np.inf) -> None:
        start = time.perf_counter()
        while not self.is_done(request):
            if (waited := time.perf_counter() - start) > patience:
                self._abort()
            if waited > SPIN_SECONDS:  # another rank is compiling or saving, and may want this core
                time.sleep(1e-4)
            else:
                yield_core()

    def _opened(self, request: Any) -> Any:
        self._open.append(request)
        return request

    def _exchange(
        self,
        activity: str,
        figures: Sequence[float] = (),
        failure: BaseException | None = None,
        patience: float = np.inf,
    ) -> Array:
        message = "" if failure is None else f"{type(failure).__name__}: {failure}".removesuffix(": ")
        if self._open:  # something such as Ctrl-C broke into a collective, so the ranks are out of step
            print(f"rank {self.rank} was interrupted: {message}", file=sys.stderr)
            self._abort()
        padded = (*figures, *[0] * (FIGURES - len(figures)))
        own = np.array([(padded, activity.encode(), message.encode(errors="replace"))], _NOTE)
        notes = np.empty(self.count, _NOTE)
        self.wait(self._opened(self._comm.Iallgather(own.view(U8), notes.view(U8))), patience)
        return notes

    def _leave(self) -> None:
        """MPI's own farewell would wait for ever for ranks that wait for this one."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        uncaught = getattr(sys, "last_value", None)
        patience = np.inf if uncaught is None else LAST_WORDS_SECONDS
        while (self._exchange(_EXIT, (), uncaught, patience)["activity"] != _EXIT.encode()).any():
            pass

    def _abort(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._mpi.COMM_WORLD.Abort(1)

    def _sharing_cores(self) -> int:
        """How many ranks may run on this one's cores. A launcher may have given each its own."""
        machine = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        own = affinity()
        machine.Allreduce(self._mpi.IN_PLACE, last := np.array([own[-1]]), self._mpi.MAX)
        users = np.bincount(own, minlength=last[0] + 1)
        machine.Allreduce(self._mpi.IN_PLACE, users)
        machine.Free()
        return int(users[own].max())


def _trouble(notes: Array, own: int) -> str | None:
    for rank, failure in enumerate(notes["failure"]):
        if failure:
            return f"rank {rank} failed with {failure.decode(errors='replace')}"
    activities = [activity.decode() for activity in notes["activity"]]
    for rank, activity in enumerate(activities):
        if activity != activities[own]:
            return (
                f"rank {rank} is {activity} while rank {own} is {activities[own]}. All ranks must make "
                "the same calls; only `fit` lets their data differ in length"
            )
    return None


@cache
def world() -> Ranks | None:
    """None if this process is the only one."""
    is_alone = not any(name.startswith(("PMI", "OMPI_", "PALS_", "SLURM_")) for name in os.environ)
    if is_alone and "mpi4py.MPI" not in sys.modules:
        return None  # starting MPI would only open ports
    if _is_on_one_machine():  # or UCX, under MPICH, listens on every network
        os.environ.setdefault("UCX_TLS", "self,sm")
    # Launchers overlook a rank that ends before it has started MPI, and MPI waits for it with the GIL held.
    faulthandler.dump_traceback_later(JOIN_SECONDS, exit=True, file=_STDERR)
    try:
        return _wait_for_all_ranks_to_create_a_trainer()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_create_a_trainer() -> Ranks | None:
    launched = max(int(os.environ.get(name, "1")) for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause, remedy = str(error).partition("\n")[0], pip_install("stolon[mpi]", "mpich")
        raise StolonError(f"distributed training needs mpi4py and an MPI ({cause}): {remedy}") from error
    if launched > 1 and MPI.COMM_WORLD.Get_size() == 1:
        raise StolonError(
            f"{launched} processes were started, but each is alone: "
            "mpiexec belongs to another MPI than the one that mpi4py loads"
        )
    return Ranks(MPI) if MPI.COMM_WORLD.Get_size() > 1 else None


def _is_on_one_machine() -> bool:
    """As MPICH's launchers tell it: Hydra by its counts, and gforker, which only forks, by its own mark."""
    size = os.environ.get("PMI_SIZE")
    is_forked = os.environ.get("MPI_UNIVERSE_SIZE") == "-1" and "PMI_HOSTNAME" not in os.environ
    return size is not None and (is_forked or os.environ.get("MPI_LOCALNRANKS") == size)
