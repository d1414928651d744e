"""What a requester learns about a task while the task runs, and how it answers a question.

The requester asks for everything after the position that it has reached, so a lost reply or a lost
link loses nothing. The provider keeps all of this in memory only.
"""

import codecs
from base64 import b64encode
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.follow import OutputEvent, ProgressEvent
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import load
from tallynode.wire.rpc.frames import Headers

FOLLOW = "tally.task.follow"
REPLY = "tally.task.reply"
QUESTION_HEADER = "tally-question"  # A status reply has this header while a question is open.

WAIT_SECS = 5.0  # A provider that has nothing new answers a FOLLOW call after this long.
MAX_CHUNK_BYTES = 64 << 10
MAX_PROGRESS_NOTES = 64
MAX_PROGRESS_TEXT_BYTES = 512
MAX_QUESTION_BYTES = 4000  # A question must fit in a header.
MAX_REPLY_BYTES = 64 << 10

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class ProgressNote(Struct, frozen=True):
    """The report of progress with this `number`, made after `offset` bytes of output."""

    number: _Count
    offset: _Count
    fraction: Annotated[float, Meta(ge=0, le=1)] | None
    text: Annotated[str, Meta(max_length=MAX_PROGRESS_TEXT_BYTES)]


class Position(Struct, frozen=True):
    """How much a follower has received. An `offset` of None asks for no output."""

    offset: _Count | None = 0
    progress: _Count = 0


class FollowRequest(Struct, frozen=True):
    """Asks for what follows a position. With `wait`, the provider waits until there is news."""

    task_id: str
    position: Position
    wait: bool


class News(Struct, frozen=True):
    """What follows a position. `is_last` says that the task has ended and nothing more follows."""

    output: Annotated[bytes, Meta(max_length=MAX_CHUNK_BYTES)] = b""
    progress: Annotated[tuple[ProgressNote, ...], Meta(max_length=MAX_PROGRESS_NOTES)] = ()
    is_last: bool = False


NEWS_OR_NULL: Any = News | None  # Null means that the provider holds nothing for the task.


class Question(Struct, frozen=True):
    """A task's question to its requester. `expires_at` is in Unix seconds."""

    number: _Count
    text: Annotated[str, Meta(max_length=MAX_QUESTION_BYTES)]
    expires_at: Annotated[int, Meta(ge=0, le=2**35)]


class ReplyRequest(Struct, frozen=True):
    """The reply to one question. Sending the same reply again is harmless."""

    task_id: str
    number: _Count
    text: str


# The response to a REPLY call. `other_reply` means that the question already has a different reply.
REPLY_VERDICT: Any = Literal["taken", "other_reply", "no_question"]


def question_in(headers: Headers) -> Question | None:
    """Return the question in a status reply. An unreadable question must not hide the status."""
    try:
        return next(
            (load(data, Question) for name, data in headers if name == QUESTION_HEADER), None
        )
    except Malformed:
        return None


class EventMaker:
    """Turns each piece of news into events, in the order in which the task produced them.

    Output is cut only between characters. The first `skip` bytes of the output make no events.
    """

    def __init__(self, *, output: bool = True, skip: int = 0) -> None:
        self.position = Position(0 if output else None)
        self._skip = skip
        self._held = b""  # The first bytes of a character whose other bytes have not come yet.

    def events(self, news: News) -> list[ProgressEvent | OutputEvent]:
        events: list[ProgressEvent | OutputEvent] = []
        start, taken = self.position.offset or 0, 0
        for note in news.progress:
            end = max(taken, note.offset - start)
            events += self._output_events(news.output[taken:end], is_last=False)
            events.append(ProgressEvent(note.fraction, note.text))
            self.position, taken = Position(self.position.offset, note.number), end
        return events + self._output_events(news.output[taken:], is_last=news.is_last)

    def _output_events(self, new: bytes, *, is_last: bool) -> list[ProgressEvent | OutputEvent]:
        if self.position.offset is None:
            return []
        end = self.position.offset + len(new)
        self.position = Position(end, self.position.progress)
        data, self._held = self._held + new, b""
        data = data[max(0, self._skip - (end - len(data))) :]
        offset = end - len(data)
        try:
            text, used = codecs.utf_8_decode(data, "strict", is_last)
        except UnicodeDecodeError:
            return [OutputEvent(offset, "", b64encode(data).decode())]
        self._held = data[used:]
        return [OutputEvent(offset, text)] if text else []
