"""The receiving end of the edges from one node.

A credit lends the sender a block for one step. Credits are given in the order of the steps, so the oldest
step in flight always has one on every edge, and no wait for credit can be part of a cycle.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError, MemoryLimitError, StolonError
from stolon.core.sizes import format_size
from stolon.distributed.transport.link import Link, ReceiveBuffer, laid_out
from stolon.distributed.transport.mailbox import Frames
from stolon.distributed.transport.wire import EdgeError, Format, MessageKind, MessagePart, edge_name
from stolon.memory.arrays import view
from stolon.memory.pool import paged

# Counts bytes towards a memory limit for as long as its result lives, or raises a `MemoryLimitError`.
Admit: TypeAlias = Callable[[int], object]


@dataclass(eq=False)
class _Block:
    buffer: ReceiveBuffer
    claim: object
    loan: Callable[[], "_Loan | None"] = lambda: None


@dataclass(eq=False)
class _Loan:
    """One step's use of a block. It lasts while the sender may write, and then while any tensor lives."""

    block: _Block | None = None  # none if the step's tensors are empty, or their size is not known yet
    refusal: StolonError | None = None
    parts: Sequence[MessagePart] = ()  # once they have arrived

    @property
    def nbytes(self) -> int:
        return len(self.block.buffer.memory) if self.block else 0


class Arrivals:
    """Blocks have one size, and are used again and again. They are replaced when a step outgrows them.

    With `admit`, a block is lent only when the sender has asked, and has just the size that it asked for.
    """

    def __init__(self, formats: Sequence[Format], link: Link, admit: Admit | None) -> None:
        self._formats, self._link, self._admit = formats, link, admit
        self._most_bytes = laid_out(form.most_bytes for form in formats)[1]
        self._step = self._block_bytes = 0  # the next step to be taken
        self._loans: deque[_Loan] = deque()  # from that step on
        self._blocks: list[_Block] = []

    def lend(self, count: int) -> Iterator[Frames]:
        """The credits that are missing for the next `count` steps."""
        while len(self._loans) < count:
            loan = _Loan()
            if self._block_bytes and not self._admit:
                with suppress(DeviceError):  # the sender will ask, and by then a block may be free
                    loan = self._new_loan()
            yield self._credit(loan)

    def grow(self, request: MessagePart) -> Iterator[Frames]:
        """The sender has given up all its credits, and they are given anew."""
        self._due(request)
        count = len(self._loans)
        if request.nbytes > self._most_bytes:
            raise self._fault(request, f"its tensors cannot take {request.nbytes} bytes")
        while self._step + len(self._loans) > request.step:
            self._loans.pop()
        if not self.suits(request.nbytes):
            roomy = min(request.nbytes + request.nbytes // 4, self._most_bytes)
            self._block_bytes, self._blocks = paged(request.nbytes if self._admit else roomy), []
        try:
            loan = self._new_loan()
        except (MemoryLimitError, DeviceError) as error:
            loan, self._block_bytes = _Loan(refusal=error.with_traceback(None)), 0
        yield self._credit(loan)
        yield from self.lend(count)

    def suits(self, nbytes: int) -> bool:
        return paged(nbytes) == self._block_bytes if self._admit else nbytes <= self._block_bytes

    def add_piece(self, piece: MessagePart) -> None:
        block, end = self._due(piece).block, piece.nbytes + len(piece.frame)
        if block is None or end > len(block.buffer.memory):
            raise self._fault(piece, f"its block ends before byte {end}")
        block.buffer.memory[piece.nbytes : end] = np.frombuffer(piece.frame, np.uint8)

    def add(self, parts: Sequence[MessagePart]) -> None:
        loan, kinds = self._due(parts[0]), {part.kind for part in parts}
        if [part.edge for part in parts] != [form.edge for form in self._formats] or len(kinds) > 1:
            raise self._fault(
                parts[0], "it needs one header of one kind for each edge from that node, in order"
            )
        if (nbytes := laid_out(part.nbytes for part in parts)[1]) > loan.nbytes:
            raise self._fault(parts[0], f"its block has {loan.nbytes} bytes, and not {nbytes}")
        loan.parts = parts

    def has_step(self) -> bool:
        return bool(self._loans and self._loans[0].parts)

    def take_step(self) -> dict[str, Array] | StolonError | None:
        """Its tensors, or why there was no room for them, or None if the sender skipped it."""
        loan, self._step = self._loans.popleft(), self._step + 1
        if loan.parts[0].kind == MessageKind.SKIP:
            return loan.refusal
        offsets, _ = laid_out(part.nbytes for part in loan.parts)
        start = loan.block.buffer.memory.ctypes.data if loan.block else 0
        return {
            x.edge.name: view(start + offset, x.edge.port.dtype, x.shape, loan)
            if x.nbytes
            else np.empty(x.shape, x.edge.port.dtype)
            for x, offset in zip(loan.parts, offsets, strict=True)
        }

    def drop_idle_blocks(self) -> None:
        self._blocks = [block for block in self._blocks if block.loan()]

    def _new_loan(self) -> _Loan:
        if (block := next((x for x in self._blocks if x.loan() is None), None)) is None:
            claim = self._admit and self._admit(self._block_bytes)
            try:
                self._blocks.append(block := _Block(self._link.open(self._block_bytes), claim))
            except OSError as error:
                size, edge = format_size(self._block_bytes), edge_name(self._formats[0].edge)
                raise DeviceError(f"cannot allocate {size} for {edge}: {error.strerror}") from error
        block.loan = weakref.ref(loan := _Loan(block))
        return loan

    def _credit(self, loan: _Loan) -> Frames:
        signal, step = self._formats[0].signal, self._step + len(self._loans)
        self._loans.append(loan)
        if loan.refusal:
            return [signal(MessageKind.REFUSAL, step)]
        return [
            signal(MessageKind.CREDIT, step, loan.nbytes),
            loan.block.buffer.location if loan.block else b"",
        ]

    def _due(self, part: MessagePart) -> _Loan:
        arrived = sum(bool(loan.parts) for loan in self._loans)
        if part.step >= (ceiling := self._step + len(self._loans)):
            raise self._fault(part, f"had credit only for steps below {ceiling}")
        if part.step != self._step + arrived:
            raise self._fault(part, f"step {self._step + arrived} was due")
        return self._loans[arrived]

    def _fault(self, part: MessagePart, reason: str) -> EdgeError:
        return EdgeError(f"{edge_name(part.edge)} was sent step {part.step}, but {reason}", part.edge.source)
