"""The messages between the daemon and the runner. Each is a 4-byte length and then msgpack.

The daemon numbers its calls, and every message about a call carries that number in `call`.
"""

from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import msgspec
import trio
from msgspec import Struct, field

from tallynode.node.executors.launcher import (
    Answer,
    CallResult,
    Job,
    JobEvent,
    Outcome,
    Program,
    ProgramState,
)

# The two ends can have different versions only if tallynode was upgraded under a running daemon.
VERSION = 4
MAX_MESSAGE_BYTES = 65 << 20  # This exceeds the longest prompt and the largest held output.
_LENGTH_BYTES = 4
_READ_BYTES = 1 << 18

T = TypeVar("T")


class RunJob(Struct, tag="Run"):
    """Asks the runner to call `Launcher.run`."""

    call: int
    job: Job


class RunHook(Struct, tag="Ask"):
    """Asks the runner to call `Launcher.ask`."""

    call: int
    program: Program
    document: bytes


class CancelJob(Struct, tag="Cancel"):
    """Asks the runner to cancel a job. The job still gets a reply."""

    call: int


class RespondToJob(Struct, tag="Respond"):
    """Asks the runner to call `Launcher.respond`."""

    job_id: str
    result: CallResult


class KeepPrograms(Struct, tag="Keep"):
    """Asks the runner to call `Launcher.keep`. It is sent first, and again after each reload."""

    programs: frozenset[Program]
    log_level: int  # The runner cannot read the config.


class RunnerHello(Struct, tag="Hello"):
    """The runner's first message. It says that no task of an earlier runner is still alive."""

    version: int


class RunnerReply(Struct, tag="Reply"):
    """Ends a call, with the outcome of a job, the answer of a hook, or why a hook gave none."""

    call: int
    outcome: Outcome | None = field(default=None, name="ending")
    answer: Answer | None = None
    why_no_answer: str = ""


class ResultChunk(Struct, tag="Piece"):
    """The next bytes of a job's result file. The job's reply follows the last chunk."""

    call: int
    data: bytes


class JobReport(Struct, tag="Report"):
    """An event of a job that has not ended."""

    call: int
    event: JobEvent


class StatesReport(Struct, tag="States"):
    """The programs that are not ready. It answers `KeepPrograms`, and follows each change."""

    not_ready: list[tuple[Program, ProgramState]]
    programs_seen: int  # How many `KeepPrograms` messages the runner has acted on.


class Heartbeat(Struct, tag="Heartbeat"):
    """Shows that the runner is alive, since a job may wait for a worker for any length of time."""


class BadMessage(Exception):
    """The other end broke the protocol."""


def pack(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


class MessageReader(Generic[T]):
    """Iterates over the messages of a stream. A message that the stream cuts off is dropped."""

    def __init__(self, stream: trio.abc.ReceiveStream, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self._stream = stream
        self._decoder = decoder
        self._buffer = bytearray()

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        length = int.from_bytes(await self._read_exactly(_LENGTH_BYTES))
        if length > MAX_MESSAGE_BYTES:
            raise BadMessage(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
        try:
            return self._decoder.decode(await self._read_exactly(length))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(f"a message is malformed: {error!r}") from None

    async def _read_exactly(self, count: int) -> bytearray:
        while len(self._buffer) < count:
            try:
                chunk = await self._stream.receive_some(_READ_BYTES)
            except trio.BrokenResourceError:
                chunk = b""
            if not chunk:
                raise StopAsyncIteration
            self._buffer += chunk
        data = self._buffer[:count]
        del self._buffer[:count]
        return data


DaemonMessage = RunJob | RunHook | CancelJob | RespondToJob | KeepPrograms
DAEMON_MESSAGES: msgspec.msgpack.Decoder[DaemonMessage] = msgspec.msgpack.Decoder(DaemonMessage)
RunnerMessage = RunnerHello | RunnerReply | ResultChunk | JobReport | StatesReport | Heartbeat
RUNNER_MESSAGES: msgspec.msgpack.Decoder[RunnerMessage] = msgspec.msgpack.Decoder(RunnerMessage)
