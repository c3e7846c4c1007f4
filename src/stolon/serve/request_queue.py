"""The requests that the model has in hand, and the bridge from its thread to the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain

from starlette.types import Receive

from stolon import LanguageModel, Reply
from stolon.serve.completions import Updates
from stolon.serve.errors import ApiError, as_api_error
from stolon.serve.parameters import Parameters

_Outcome = str | Future[Reply]  # a piece of text, or a future that is done
_Deliver = Callable[[int, _Outcome], None]
_STOPPING = "the server is stopping"


class RequestQueue:
    """Each reply has a place until it is done, its client hangs up, or the queue closes."""

    def __init__(self, lm: LanguageModel, limit: int) -> None:
        self._lm, self._limit, self._is_closed = lm, limit, False
        self._reserved = 0  # places for replies that are yet to be submitted
        self._submitted: dict[asyncio.Task[None], list[Future[Reply]]] = {}  # by the task that watches them
        # Tokenizing may take long and use much memory, so it is done off the loop, a request at a time.
        self._submitter = ThreadPoolExecutor(1, "stolon-submit")

    def close(self) -> None:
        self._is_closed = True
        for future in chain(*self._submitted.values()):
            future.cancel()

    async def start(self, parameters: Parameters, receive: Receive) -> Updates:
        """A refusal is raised here, while the response can still have its status."""
        self._check_room(count := len(parameters.prompts()) * parameters.n)
        loop, outcomes = asyncio.get_running_loop(), asyncio.Queue[tuple[int, _Outcome]]()

        def deliver(index: int, outcome: _Outcome) -> None:
            loop.call_soon_threadsafe(outcomes.put_nowait, (index, outcome))

        self._reserved += count
        try:
            futures = await loop.run_in_executor(self._submitter, self._submit, parameters, deliver)
        finally:
            self._reserved -= count
        watcher = asyncio.create_task(self._cancel_when_unwanted(futures, receive))
        self._submitted[watcher] = futures
        watcher.add_done_callback(self._submitted.pop)
        return _updates(outcomes, count)

    def _check_room(self, count: int) -> None:
        if count > self._limit:
            raise ApiError(400, f"the request asks for {count} replies, and --max-requests is {self._limit}")
        unfinished = sum(not future.done() for future in chain(*self._submitted.values()))
        if self._reserved + unfinished + count > self._limit:
            message = f"the queue is full (--max-requests is {self._limit}): try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def _submit(self, parameters: Parameters, deliver: _Deliver) -> list[Future[Reply]]:
        if self._is_closed:
            raise ApiError(503, _STOPPING)
        futures: list[Future[Reply]] = []
        try:
            for prompt in parameters.prompts():
                for choice in range(parameters.n):
                    send = partial(deliver, len(futures))
                    on_text = send if parameters.stream else None
                    futures.append(self._lm.submit(prompt, on_text=on_text, **parameters.settings(choice)))
                    futures[-1].add_done_callback(send)
        except Exception as error:
            for future in futures:
                future.cancel()
            raise as_api_error(error) from None
        return futures

    async def _cancel_when_unwanted(self, futures: list[Future[Reply]], receive: Receive) -> None:
        """ASGI reports a disconnect when the client hangs up, and also when the response has ended."""
        while not self._is_closed and (await receive())["type"] != "http.disconnect":
            pass
        for future in futures:
            future.cancel()


async def _updates(outcomes: asyncio.Queue[tuple[int, _Outcome]], unfinished: int) -> Updates:
    while unfinished:
        index, outcome = await outcomes.get()
        if isinstance(outcome, str):
            yield index, outcome
            await asyncio.sleep(0)  # or a backlog is all written before the loop sees a hang-up
        elif outcome.cancelled():  # or else the client has hung up, and will read nothing
            raise ApiError(503, _STOPPING)
        elif error := outcome.exception():
            raise as_api_error(error)
        else:
            unfinished -= 1
            yield index, outcome.result()
