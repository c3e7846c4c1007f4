"""The sending end of the edges to one node."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stolon.core.dtypes import Array
from stolon.distributed.transport.link import Link, Payload, laid_out
from stolon.distributed.transport.mailbox import Frames
from stolon.distributed.transport.wire import Format, MessageKind, MessagePart


class Parcel(NamedTuple):
    """One step's tensors."""

    headers: bytes
    payloads: Sequence[Payload] = ()
    nbytes: int = 0


class Departures:
    def __init__(self, formats: Sequence[Format], link: Link) -> None:
        self.waiting: deque[Parcel] = deque()
        self._formats, self._link, self._step = formats, link, 0
        self._credits: deque[MessagePart] = deque()  # from `_step` on

    def parcel(self, step: int, tensors: Mapping[str, Array] | None, copy: bool = False) -> Parcel:
        """With no tensors, it skips the step."""
        if tensors is None:
            return Parcel(b"".join(form.signal(MessageKind.SKIP, step) for form in self._formats))
        pairs = [form.encode(step, tensors[form.edge.name], copy=copy) for form in self._formats]
        headers, contents = zip(*pairs, strict=True)
        offsets, nbytes = laid_out(map(len, contents))
        return Parcel(b"".join(headers), [x for x in map(Payload, offsets, contents) if len(x.data)], nbytes)

    def accept(self, credit: MessagePart) -> None:
        """Or a refusal. One that is out of turn has crossed a request, and will be given again."""
        if credit.step == self._step + len(self._credits):
            self._credits.append(credit)

    def flush(self) -> Iterator[Frames]:
        """Writes the steps that have credit, and gives the messages that say so."""
        signal = self._formats[0].signal
        while self.waiting and self._credits:
            parcel, credit = self.waiting[0], self._credits.popleft()
            if credit.kind == MessageKind.REFUSAL:
                parcel = self.parcel(self._step, None)
            elif parcel.nbytes > credit.nbytes:
                self._credits.clear()  # so the receiver may free their blocks
                yield [signal(MessageKind.REQUEST, self._step, parcel.nbytes)]
                return
            for offset, piece in self._link.write(bytes(credit.frame), parcel.payloads):
                yield [signal(MessageKind.PIECE, self._step, offset), piece]
            yield [parcel.headers]
            self.waiting.popleft()
            self._step += 1
