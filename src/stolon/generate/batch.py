"""The requests in flight, and the thread that takes them further, a forward pass at a time."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.generate.decoder import Decoder, Extension, Footprint, KeyValueCache
from stolon.generate.generation import Generation, Reply
from stolon.generate.prefixes import PrefixCache
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.request import Stop
from stolon.system import forks
from stolon.system.interrupts import deferred

MOST_RUNNING = 32  # each has a cache, so the others wait
SWEEP_SECONDS = 0.1  # between looks at those that wait, for timeouts and cancellations
_CLOSED = "the language model is closed"


@dataclass(eq=False)
class _Request:
    generation: Generation
    footprint: Footprint
    deadline: Stop
    future: Future[Reply]  # pending to the end, so it can be cancelled
    cache: KeyValueCache | None = None


class _Step(NamedTuple):
    request: _Request
    extension: Extension[Any]


class _Pass(NamedTuple):
    steps: list[_Step]
    finish: Callable[[], Sequence[Array]]


class RunningBatch:
    """Requests join and leave between passes. The thread lives only while there are any."""

    def __init__(self, decoder: Decoder[Any]) -> None:
        self._decoder, self._prefixes, self._is_closed = decoder, PrefixCache(), False
        self.after_fork()
        forks.watch(self)
        # Once, and not for each thread, since `atexit` never reuses a slot.
        self._at_exit = atexit.register(partial(RunningBatch._close_if_busy, weakref.ref(self)))

    @staticmethod
    def _close_if_busy(held: "weakref.ref[RunningBatch]") -> None:
        """Or a pass might run on at exit, in memory that is being freed."""
        if (batch := held()) and batch._thread:
            batch.close()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # re-entrant, since a finaliser may close the model
        self._requests: list[_Request] = []  # in the order in which they came
        self._passes: deque[_Pass] = deque()  # that are under way
        self._thread: threading.Thread | None = None
        self._next_sweep = 0.0

    def submit(
        self, future: Future[Reply], generation: Generation, footprint: Footprint, deadline: Stop
    ) -> None:
        request = _Request(generation, footprint, deadline, future)
        with deferred(), self._lock:
            if self._is_closed:
                raise StolonError(_CLOSED)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="stolon-generate", daemon=True)
                thread.start()
                self._thread = thread
            self._requests.append(request)

    def close(self) -> None:
        """Requests in flight fail at their next step."""
        with deferred(), self._lock:
            self._is_closed, thread = True, self._thread
        if thread and thread is not threading.current_thread():
            thread.join()
        atexit.unregister(self._at_exit)
        self._prefixes = PrefixCache()
        self._decoder.close()

    def _work(self) -> None:
        while requests := self._next_round():
            busy = {step.request for each in self._passes for step in each.steps}
            going = [x for x in requests if x in busy or self._goes_on(x)]
            running = going[: self._running(going)]
            share = -(-len(running) // self._decoder.depth)
            self._round(idle := [x for x in running if x not in busy][:share], running)
            if self._passes and (len(self._passes) == self._decoder.depth or not idle):
                self._finish(*self._passes.popleft())

    def _next_round(self) -> list[_Request]:
        with self._lock:
            if self._thread is not threading.current_thread():  # a signal's handler cut its `start` short
                return []
            if not self._requests:
                self._thread = None
            if (now := time.perf_counter()) < self._next_sweep:  # or a long queue would slow every pass
                return self._requests[:MOST_RUNNING]
            self._next_sweep = now + SWEEP_SECONDS
            return self._requests.copy()

    def _running(self, requests: list[_Request]) -> int:
        """How many of the first have room to grow to their ends, so that none that starts has to wait."""
        caches = forward = 0
        for count, request in enumerate(requests):
            caches, forward = caches + request.footprint.cache, max(forward, request.footprint.forward)
            if count == MOST_RUNNING or caches + forward > self._decoder.capacity:
                return count
        return len(requests)

    def _goes_on(self, request: _Request) -> bool:
        with self._failing(request):
            if request.future.cancelled():
                raise CancelledError
            if self._is_closed:
                raise StolonError(_CLOSED)
            request.deadline()
            return True
        return False

    def _round(self, chosen: list[_Request], running: list[_Request]) -> None:
        """Each reply gains a token. Prompts fill the rest of the pass, in the order in which they came."""
        decoder = self._decoder
        steps: list[_Step] = []
        for request in sorted(chosen, key=lambda x: not x.generation.tokens):
            if room := decoder.chunk - sum(len(step.extension.tokens) for step in steps):
                with self._failing(request):
                    steps.append(_Step(request, self._extension(request, room, running)))
            if steps and not decoder.is_batched:
                self._finish(*self._start([steps.pop()]))
        if steps:
            self._passes.append(self._start(steps))

    def _extension(self, request: _Request, room: int, running: list[_Request]) -> Extension[Any]:
        generation, prompt = request.generation, request.generation.prompt
        if request.cache is None:
            self._make_room(self._decoder.growth(0, 1))
            reused = self._prefixes.fork_for(prompt[:-1], (x.cache for x in running if x.cache))
            request.cache = reused or self._decoder.new_cache()
        done = len(request.cache.tokens)
        tokens = generation.tokens[-1:] or prompt[done : done + room]
        return Extension(request.cache, tokens, wants_logits=done + len(tokens) >= len(prompt))

    def _start(self, steps: list[_Step]) -> _Pass:
        decoder, extensions = self._decoder, [step.extension for step in steps]
        grown = sum(decoder.growth(len(x.cache.tokens), len(x.tokens)) for x in extensions)
        self._make_room(grown + sum(step.request.footprint.forward for step in steps))
        return _Pass(steps, decoder.start(extensions))

    def _finish(self, steps: list[_Step], finish: Callable[[], Sequence[Array]]) -> None:
        """A pass that fails is tried again in halves. So it fails only those that would fail alone."""
        rows: Iterator[Array] | None = None
        with self._failing(steps[0].request) if len(steps) == 1 else suppress(BaseException):
            rows = iter(finish())
        if rows is not None:
            for step in steps:
                self._advance(step.request, next(rows) if step.extension.wants_logits else None)
        elif half := len(steps) // 2:
            self._finish(*self._start(steps[:half]))
            self._finish(*self._start(steps[half:]))

    def _advance(self, request: _Request, logits: Array | None) -> None:
        assert request.cache is not None
        is_prompt, reply = not request.generation.tokens, None
        with self._failing(request):
            reply = None if logits is None else request.generation.advance(logits)
            if is_prompt or reply:
                self._prefixes.keep(request.cache)
        if reply and self._leave(request):
            request.future.set_result(reply)

    def _make_room(self, nbytes: int) -> None:
        while self._prefixes and self._decoder.is_short_of(nbytes):
            self._prefixes.drop_oldest()

    @contextmanager
    def _failing(self, request: _Request) -> Iterator[None]:
        """An error ends that request, and no other."""
        try:
            yield
        except BaseException as error:
            drop_frames(error)
            self._prefixes.forget(request.cache)
            if self._leave(request):
                request.future.set_exception(error)

    def _leave(self, request: _Request) -> bool:
        """Frees its room. Returns whether anyone still waits for it."""
        request.cache = None
        with self._lock:
            self._requests.remove(request)
        return request.future.set_running_or_notify_cancel()
