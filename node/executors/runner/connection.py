"""The daemon's connection to its runner. A call that no runner can have seen goes to the next."""

import logging
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import trio
from attrs import define, field

from tallynode.node.executors.launcher import Program
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.spool import Spool

log = logging.getLogger(__name__)

HELLO_SECS = 30.0
RECONNECT_SECS = 0.5


@define(eq=False)
class Call:
    number: int
    frame: bytes
    sent: bool = False  # Its last byte was written, so the runner may have acted on it.
    withdrawn: bool = False  # It is not to be offered to another runner.
    reply: protocol.Reply | None = None
    spool: Spool | None = None
    left: trio.Event = field(factory=trio.Event)  # Sent or done.
    done: trio.Event = field(factory=trio.Event)

    def settle(self) -> None:
        self.left.set()
        self.done.set()


class RunnerLink:
    def __init__(self, address: str) -> None:
        self.connected = False
        self.met = trio.Event()
        self.trouble = "it does not answer"
        self._address = address
        # Both are bounded by the callers, who each wait for their call.
        self._unsent: OrderedDict[int, Call] = OrderedDict()
        self._taken: dict[int, Call] = {}  # Sent, or being sent.
        self._cancels: set[int] = set()
        self._programs: frozenset[Program] | None = None
        self._work = trio.Event()
        self._connection = trio.CancelScope()

    def keep(self, programs: frozenset[Program]) -> None:
        self._programs = programs
        self._work.set()

    def enqueue(self, request: protocol.Run | protocol.Ask) -> Call:
        call = self._unsent[request.call] = Call(request.call, protocol.pack(request))
        self._work.set()
        return call

    def withdraw(self, call: Call) -> None:
        call.withdrawn = True
        if self._unsent.pop(call.number, None):
            call.settle()

    @contextmanager
    def cancelling(self, call: Call) -> Iterator[None]:
        """Asks the runner to end that call, for as long as its caller waits."""
        self._cancels.add(call.number)
        self._work.set()
        try:
            yield
        finally:
            self._cancels.discard(call.number)

    def hang_up(self, trouble: str) -> None:
        """Which settles every call that the runner had taken."""
        self.trouble = trouble
        self._connection.cancel()

    async def stay_connected(self) -> NoReturn:
        """Under systemd, connecting is also what starts a runner."""
        logged = None
        while True:
            try:
                async with await trio.open_unix_socket(self._address) as stream:
                    await self._converse(stream)
            except (OSError, protocol.BadFrame) as error:
                self.trouble = str(error)
            if self.connected or self.trouble != logged:
                log.error("no runner at %s, so tasks wait: %s", self._address, self.trouble)
            logged, self.connected = self.trouble, False
            await trio.sleep(RECONNECT_SECS)

    async def _converse(self, stream: trio.SocketStream) -> None:
        replies = protocol.Reader(stream, protocol.REPLIES)
        hello = None
        with trio.move_on_after(HELLO_SECS):
            hello = await anext(replies, None)
        if hello is None:
            raise protocol.BadFrame("it does not answer")
        if hello != protocol.Hello(protocol.VERSION):
            raise protocol.BadFrame("it is of another release; restart the daemon")
        if self.met.is_set():
            log.info("a runner is back")
        self.connected, self.trouble = True, "it went away"
        self.met.set()
        try:
            async with trio.open_nursery() as nursery:
                self._connection = nursery.cancel_scope
                nursery.start_soon(self._write, stream)
                await self._read(replies)
                nursery.cancel_scope.cancel()
        finally:
            self._give_up_taken()

    async def _read(self, replies: protocol.Reader[protocol.Said]) -> None:
        try:
            async for reply in replies:
                if isinstance(reply, protocol.Hello) or not (call := self._taken.get(reply.call)):
                    continue
                if isinstance(reply, protocol.Reply):
                    del self._taken[reply.call]
                    call.reply, call.sent = reply, True
                    call.settle()
                elif call.spool:
                    await call.spool.write(reply.data)
        except protocol.BadFrame as error:
            self.trouble = str(error)

    async def _write(self, stream: trio.SocketStream) -> None:
        told = None
        # After a failed write the reader goes on, since answers may be on their way.
        with suppress(trio.BrokenResourceError):
            while True:
                if self._programs is not None and self._programs is not told:
                    told = self._programs
                    await stream.send_all(
                        protocol.pack(protocol.Keep(told, log.getEffectiveLevel()))
                    )
                elif self._cancels:
                    await stream.send_all(protocol.pack(protocol.Cancel(self._cancels.pop())))
                elif self._unsent:
                    number, call = self._unsent.popitem(last=False)
                    self._taken[number] = call
                    await stream.send_all(call.frame)  # It raises only with bytes unwritten.
                    call.sent = True
                    call.left.set()
                else:
                    self._work = trio.Event()
                    await self._work.wait()

    def _give_up_taken(self) -> None:
        while self._taken:
            number, call = self._taken.popitem()
            if call.sent or call.withdrawn:
                call.settle()
            else:
                self._unsent[number] = call
                self._unsent.move_to_end(number, last=False)
