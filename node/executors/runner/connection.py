"""The daemon's connection to the runner, which is opened again whenever a runner ends.

A call that was sent whole may have started a task, so it is never sent again. A call that was not
sent, or was sent only in part, waits for the next runner.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import trio
from attrs import define, field

from tallynode.node.executors.launcher import (
    LOADING,
    READY,
    Ask,
    Began,
    CallResult,
    Program,
    ProgramState,
    ProgramStates,
    Report,
    ignore_event,
)
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.spool import Spool

log = logging.getLogger(__name__)

HELLO_SECS = 30.0
RECONNECT_SECS = 0.5


@define(eq=False)
class RunnerCall:
    """A request to the runner, from the moment that it is queued until it is done."""

    number: int
    message: bytes
    sent: bool = False  # The last byte was written, so the runner may have acted on the call.
    withdrawn: bool = False  # The call must not wait for another runner.
    reply: protocol.RunnerReply | None = None
    spool: Spool | None = None
    report: Report = ignore_event
    began_at: float | None = None  # When the job began, or last stopped or resumed its time.
    dequeued: trio.Event = field(factory=trio.Event)  # The call is sent or done.
    done: trio.Event = field(factory=trio.Event)

    @property
    def received_bytes(self) -> int:
        return self.spool.size if self.spool else 0

    def finish(self) -> None:
        self.dequeued.set()
        self.done.set()


class RunnerConnection:
    """Sends queued calls to the current runner, and matches its replies to those calls."""

    def __init__(self, address: str) -> None:
        self.connected = False
        self.has_connected = trio.Event()
        self.last_error = "the runner does not answer"
        self.states = ProgramStates()
        self.heard_at = trio.current_time()  # When the runner last sent a message.
        self._address = address
        # Each call has a caller waiting for it, so admission control bounds these two tables.
        self._unsent: OrderedDict[int, RunnerCall] = OrderedDict()
        self._in_flight: dict[int, RunnerCall] = {}  # The calls that are sent or being sent.
        self._cancels: set[int] = set()
        self._results: deque[protocol.RespondToJob] = deque()  # A job has few calls at a time.
        self._programs: frozenset[Program] | None = None
        self._sent_programs: frozenset[Program] | None = None
        self._programs_sent = 0
        self._has_work = trio.Event()
        self._connection_scope = trio.CancelScope()

    def keep(self, programs: frozenset[Program]) -> None:
        for program in programs - (self._programs or frozenset()):
            if program.kind == "worker":
                self.states.set(program, LOADING)
        self._programs = programs
        self._has_work.set()

    def enqueue(self, request: protocol.RunJob | protocol.RunHook) -> RunnerCall:
        call = self._unsent[request.call] = RunnerCall(request.call, protocol.pack(request))
        self._has_work.set()
        return call

    def respond(self, job_id: str, result: CallResult) -> None:
        self._results.append(protocol.RespondToJob(job_id, result))
        self._has_work.set()

    def withdraw(self, call: RunnerCall) -> None:
        """Finish the call if it is still queued, and keep it from being queued again."""
        call.withdrawn = True
        if self._unsent.pop(call.number, None):
            call.finish()

    @contextmanager
    def cancelling(self, call: RunnerCall) -> Iterator[None]:
        """Queue a cancel for the call. If the block ends first, the cancel is not sent."""
        self._cancels.add(call.number)
        self._has_work.set()
        try:
            yield
        finally:
            self._cancels.discard(call.number)

    def disconnect(self, reason: str) -> None:
        """Close the connection, which finishes every call that was sent to this runner."""
        self.last_error = reason
        self._connection_scope.cancel()

    async def stay_connected(self) -> NoReturn:
        """Connect, and reconnect for ever. Under systemd, a connection starts a new runner."""
        logged = None
        while True:
            try:
                async with await trio.open_unix_socket(self._address) as stream:
                    await self._exchange_messages(stream)
            except (OSError, protocol.BadMessage) as error:
                self.last_error = str(error)
            if self.connected or self.last_error != logged:
                log.error("no runner at %s, so tasks wait: %s", self._address, self.last_error)
            self._note_no_runner()
            logged, self.connected = self.last_error, False
            await trio.sleep(RECONNECT_SECS)

    def _note_no_runner(self) -> None:
        """A runner that has just ended is replaced at once. A failed connection is a failure."""
        error = f"no runner at {self._address}: {self.last_error}"
        for program in self._programs or ():
            self.states.set(program, LOADING if self.connected else ProgramState("failing", error))

    async def _exchange_messages(self, stream: trio.SocketStream) -> None:
        replies = protocol.MessageReader(stream, protocol.RUNNER_MESSAGES)
        hello = None
        with trio.move_on_after(HELLO_SECS):
            hello = await anext(replies, None)
        if hello is None:
            raise protocol.BadMessage("the runner does not answer")
        if hello != protocol.RunnerHello(protocol.VERSION):
            raise protocol.BadMessage("the runner is of another release; restart the daemon")
        if self.has_connected.is_set():
            log.info("a runner is back")
        self.connected, self.last_error = True, "the runner went away"
        self._sent_programs, self._programs_sent = None, 0
        self.has_connected.set()
        try:
            async with trio.open_nursery() as nursery:
                self._connection_scope = nursery.cancel_scope
                nursery.start_soon(self._write, stream)
                await self._read(replies)
                nursery.cancel_scope.cancel()
        finally:
            self._release_in_flight()

    async def _read(self, replies: protocol.MessageReader[protocol.RunnerMessage]) -> None:
        try:
            async for message in replies:
                self.heard_at = trio.current_time()
                await self._handle(message)
        except protocol.BadMessage as error:
            self.last_error = str(error)

    async def _handle(self, message: protocol.RunnerMessage) -> None:
        match message:
            case protocol.RunnerReply() if call := self._in_flight.pop(message.call, None):
                call.reply, call.sent = message, True
                call.finish()
            case protocol.JobReport() if call := self._in_flight.get(message.call):
                if isinstance(message.event, Began | Ask):
                    call.began_at = trio.current_time()
                call.report(message.event)
            case protocol.ResultChunk() if call := self._in_flight.get(message.call):
                if call.spool:
                    await call.spool.write(message.data)
            case protocol.StatesReport():
                self._take_states(message)

    def _take_states(self, report: protocol.StatesReport) -> None:
        # A report from before the latest `keep` would show the new programs as ready.
        if self._programs is self._sent_programs and report.programs_seen == self._programs_sent:
            not_ready = dict(report.not_ready)
            for program in not_ready.keys() | self.states.not_ready.keys():
                self.states.set(program, not_ready.get(program, READY))

    async def _write(self, stream: trio.SocketStream) -> None:
        # After a failed write, reading continues, because replies may still be on their way.
        with suppress(trio.BrokenResourceError):
            while True:
                if self._programs is not None and self._programs is not self._sent_programs:
                    sent_programs = self._sent_programs = self._programs
                    self._programs_sent += 1
                    await stream.send_all(
                        protocol.pack(protocol.KeepPrograms(sent_programs, log.getEffectiveLevel()))
                    )
                elif self._cancels:
                    await stream.send_all(protocol.pack(protocol.CancelJob(self._cancels.pop())))
                elif self._results:
                    await stream.send_all(protocol.pack(self._results.popleft()))
                elif self._unsent:
                    number, call = self._unsent.popitem(last=False)
                    self._in_flight[number] = call
                    # If this raises, part of the message is unwritten, so the runner cannot act.
                    await stream.send_all(call.message)
                    call.sent = True
                    call.dequeued.set()
                else:
                    self._has_work = trio.Event()
                    await self._has_work.wait()

    def _release_in_flight(self) -> None:
        self._results.clear()
        while self._in_flight:
            number, call = self._in_flight.popitem()
            if call.sent or call.withdrawn:
                call.finish()
            else:
                self._unsent[number] = call
                self._unsent.move_to_end(number, last=False)
