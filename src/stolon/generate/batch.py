"""The requests in flight, and the thread that takes each a step further in turn."""

import atexit
import threading
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from functools import partial

from stolon.core.errors import StolonError
from stolon.generate.decoder import Decoder, Footprint, KeyValueCache
from stolon.generate.generation import Generation, Reply
from stolon.generate.prefixes import PrefixCache
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.request import Stop
from stolon.system import forks
from stolon.system.interrupts import deferred
from stolon.system.waits import SturdyFuture

MOST_RUNNING = 32  # each has a cache, so the others wait
_CLOSED = "the language model is closed"


@dataclass(eq=False)
class _Request:
    generation: Generation
    footprint: Footprint
    deadline: Stop
    future: Future[Reply] = field(default_factory=SturdyFuture)  # pending to the end, so it can be cancelled
    cache: KeyValueCache | None = None


class RunningBatch:
    """Requests join and leave between steps. The thread lives only while there are any."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._prefixes, self._is_closed = decoder, PrefixCache(), False
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # re-entrant, since a finaliser may close the model
        self._requests: list[_Request] = []  # in the order in which they came
        self._thread: threading.Thread | None = None

    @deferred()
    def submit(self, generation: Generation, footprint: Footprint, deadline: Stop) -> Future[Reply]:
        with self._lock:
            if self._is_closed:
                raise StolonError(_CLOSED)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="stolon-generate", daemon=True)
                thread.start()
                self._thread = thread
            self._requests.append(request := _Request(generation, footprint, deadline))
        return request.future

    def close(self) -> None:
        """Requests in flight fail at their next step."""
        with deferred(), self._lock:
            self._is_closed, thread = True, self._thread
        if thread and thread is not threading.current_thread():
            thread.join()
        self._prefixes = PrefixCache()
        self._decoder.close()

    def _work(self) -> None:
        atexit.register(close := partial(self.close))  # or a pass might run on in memory that is being freed
        try:
            while requests := self._next_round():
                running = self._running(requests)
                for position, request in enumerate(requests):
                    self._serve(request, may_run=position < running)
        finally:
            atexit.unregister(close)

    def _next_round(self) -> list[_Request]:
        with self._lock:
            if not self._requests:
                self._thread = None
            return self._requests.copy()

    def _running(self, requests: list[_Request]) -> int:
        """How many of the first have room to grow to their ends, so that none that starts has to wait."""
        caches = forward = 0
        for count, request in enumerate(requests):
            caches, forward = caches + request.footprint.cache, max(forward, request.footprint.forward)
            if count == MOST_RUNNING or caches + forward > self._decoder.capacity:
                return count
        return len(requests)

    def _serve(self, request: _Request, may_run: bool) -> None:
        try:
            if request.future.cancelled():
                raise CancelledError
            if self._is_closed:
                raise StolonError(_CLOSED)
            request.deadline()
            reply = self._step(request) if may_run else None
        except BaseException as error:
            drop_frames(error)
            if self._leave(request):
                request.future.set_exception(error)
        else:
            if reply and self._leave(request):
                request.future.set_result(reply)

    def _leave(self, request: _Request) -> bool:
        """Frees its room. Returns whether anyone still waits for it."""
        request.cache = None
        with self._lock:
            self._requests.remove(request)
        return request.future.set_running_or_notify_cancel()

    def _step(self, request: _Request) -> Reply | None:
        """One forward pass: of a chunk of the prompt, or of the latest token."""
        decoder, generation, prompt = self._decoder, request.generation, request.generation.prompt
        last_cut = (len(prompt) - 1) // decoder.chunk * decoder.chunk
        request.cache = request.cache or self._prefixes.longest_within(prompt[:last_cut])
        done = request.cache.length if request.cache else 0
        if request.cache and done == last_cut:
            self._prefixes.keep(prompt[:done], decoder.shareable(request.cache))
        needed = request.footprint.forward if request.cache else sum(request.footprint)
        while self._prefixes and decoder.room() < needed:
            self._prefixes.drop_oldest()
        tokens = generation.tokens[-1:] or prompt[done : done + decoder.chunk]
        logits, request.cache = decoder.forward(tokens, request.cache)
        return generation.advance(logits) if request.cache.length >= len(prompt) else None
