"""One worker, as the owner sees it."""

import copy
import itertools
import threading
from concurrent.futures import Future
from typing import Any, TypeVar

from stolon.core.errors import StolonError
from stolon.distributed.launch.launcher import Process
from stolon.distributed.transport.zeromq import ZeroMq
from stolon.distributed.workers.control import Message, Outbox, decode_error
from stolon.runtime.executor.request import Stop, never
from stolon.system.interrupts import POLL_SECONDS, deferred
from stolon.system.waits import SturdyFuture

_Result = TypeVar("_Result")


class Remote:
    """Every future that it gives ends: with the worker's answer, or with the error that ended the worker.

    Any thread may `ask` and `tell`. The rest is for the thread that watches the workers.
    """

    def __init__(self, stage: int, number: int, process: Process) -> None:
        self.stage, self.number, self.process = stage, number, process
        self.silence: float | None = 0  # the seconds for which it has owed a sign of life
        self.stall = 0.0  # the seconds since it was last known not to be deadlocked
        self.stuck_at: str | None = None
        self.has_started = self.is_loaded = False
        self.started: Future[None] = SturdyFuture()
        self._asked: dict[int, Future[Any]] = {0: self.started}
        self._tickets, self._lock = itertools.count(1), threading.Lock()
        self._error: StolonError | None = None

    def greet(self, network: ZeroMq, address: str, echo: str) -> None:
        self._outbox, self._echo = Outbox(network, address), Outbox(network, echo)
        self.has_started, self.silence = True, None
        self.hear({"ticket": 0, "result": None})

    def ping(self) -> None:
        self.silence = 0
        self._echo.send("heartbeat", worker=self.number)

    def tell(self, kind: str, **fields: Any) -> None:
        if self.has_started:
            self._outbox.send(kind, **fields)

    @deferred()
    def ask(self, method: str, data: memoryview | None = None, **arguments: Any) -> Future[Any]:
        """Once it has `started`. The worker answers in order."""
        answer: Future[Any] = SturdyFuture()
        with self._lock:
            if self._error:
                answer.set_exception(copy.copy(self._error))
                return answer
            self._asked[ticket := next(self._tickets)] = answer
        self._outbox.send("request", data, ticket=ticket, method=method, **arguments)
        return answer

    def hear(self, message: Message) -> None:
        if (answer := self._asked.pop(message["ticket"], None)) is None:
            return  # a second greeting, if Ray retried the start
        if "error" in message:
            answer.set_exception(decode_error(message["error"], self.stage))
        else:
            answer.set_result(message["result"])

    def end(self, error: StolonError) -> None:
        with self._lock:
            self._error = error
            self.process.kill()
            if self.has_started:
                self._outbox.close()
                self._echo.close()
        for ticket in list(self._asked):
            self._asked.pop(ticket).set_exception(copy.copy(error))


def result_of(future: Future[_Result], stop: Stop) -> _Result:
    """`stop` may end the wait, by raising."""
    while stop is not never and not future.done():
        stop()
        try:
            future.exception(POLL_SECONDS)
        except TimeoutError:
            continue
    return future.result()
