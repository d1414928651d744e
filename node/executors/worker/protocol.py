"""The worker protocol: writing requests as JSON lines, and reading replies. There is no I/O."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeGuard

import msgspec
from attrs import frozen
from msgspec import UNSET
from msgspec.structs import asdict, replace

from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import (
    MAX_HELD_OUTPUT_BYTES,
    Ask,
    Buy,
    CallResult,
    Job,
    JobEvent,
    Outcome,
    Output,
    Program,
    Progress,
)
from tallynode.wire.a2a.live import MAX_PROGRESS_TEXT_BYTES, MAX_QUESTION_BYTES
from tallynode.wire.artifacts import MAX_PROMPT_BYTES

MAX_ERROR_BYTES = 2048
MAX_HANDLE_BYTES = 512
EDGE_BYTES = 1024  # This much is kept from each end of a line that is over the limit.
_LINE_SLACK_BYTES = 1 << 16
_MAX_ESCAPE_BYTES = 6  # One byte of a result may be written as \u0001.
_MAX_OBJECTS_TRIED = 8
_MAX_NAME_BYTES = 1024

# Every request begins with this byte. The daemon writes the byte ahead of the first request, and
# learns that the worker has loaded when the worker reads it. The stream is the same as without it.
FIRST_BYTE = b"{"
END_LINE = b'{"type":"end","id":""}\n'  # Completes that line if no request ever follows.

_OBJECT_START = re.compile(r'\{\s*"')
_FIRST_ID = re.compile(rb'\{\s*"id"\s*:\s*"([^"\\]*)"')
_LAST_ID = re.compile(rb',\s*"id"\s*:\s*"([^"\\]*)"\s*\}\s*\Z')


def request_line(job: Job) -> bytes:
    message: dict[str, object] = {
        "type": job.verb,
        "id": job.id,
        "task_id": job.task_id,
        "service": job.service,
        "revision": job.revision,
        "prompt": job.prompt,
        "context_refs": job.context_refs,
        "tags": job.tags,
    }
    if job.attachments:
        message["attachments"] = [asdict(attachment) for attachment in job.attachments]
    if job.result_file:
        message["result_file"] = job.result_file
    if job.program.reattach:
        message |= {"handle": job.handle, "started_at": job.started_at, "deadline": job.deadline}
    return _line(message)


def secrets_line(program: Program) -> bytes:
    return _line({"type": "secrets", "secrets": dict(program.secrets)}) if program.secrets else b""


def cancel_line(job: Job) -> bytes:
    return _line({"type": "cancel", "id": job.id})


def result_line(job: Job, result: CallResult) -> bytes:
    message = {"type": "reply", "id": job.id, "call": result.call}
    if result.error is not None:
        return _line(message | {"error": result.error})
    try:
        return _line(message | {"result": result.data.decode()})
    except UnicodeDecodeError:
        return _line(message | {"result_base64": b64encode(result.data).decode()})


def _line(message: Mapping[str, object]) -> bytes:
    line = msgspec.json.encode(message)
    if not line.isascii():
        # Some line readers also split at U+2028 and U+0085, and some decode by the locale. So
        # everything but ASCII is escaped, and a requester's text cannot confuse such a reader.
        line = json.dumps(message, separators=(",", ":")).encode()
    return line + b"\n"


def line_limit(max_output_bytes: int) -> int:
    """Return the length of the longest line that could hold a result within the limit."""
    return _MAX_ESCAPE_BYTES * min(max_output_bytes, MAX_HELD_OUTPUT_BYTES) + _LINE_SLACK_BYTES


@frozen
class OverlongLine:
    """The two ends of a line that was over the limit."""

    head: bytes
    tail: bytes

    @property
    def id(self) -> str | None:
        """The id of the job, if the reply has `id` as its first or last member."""
        match = _FIRST_ID.search(self.head) or _LAST_ID.search(self.tail)
        return match[1].decode(errors="replace") if match else None


class LineSplitter:
    """Splits a stream into lines, while holding no more than `limit` bytes and one chunk."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._partial = bytearray()
        self._head: bytes | None = None  # Set while the middle of a line is being dropped.

    def feed(self, chunk: bytes) -> Iterator[bytes | OverlongLine]:
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            if self._partial or len(line) > self.limit:
                self._extend(line)
                yield self.finish()
            else:
                yield line
        self._extend(rest)

    def finish(self) -> bytes | OverlongLine:
        """Return the unfinished line. The last line of a stream needs no newline."""
        head, line = self._head, bytes(self._partial)
        self._head, self._partial = None, bytearray()
        return line if head is None else OverlongLine(head, line)

    def _extend(self, piece: bytes) -> None:
        self._partial += piece
        is_overlong = len(self._partial) > self.limit or self._head is not None
        # A progress bar writes carriage returns and no newline, for any length of time.
        if is_overlong and (bar_end := self._partial.rfind(b"\r", 0, -1)) >= 0:
            del self._partial[: bar_end + 1]
            self._head = None
        if self._head is None and len(self._partial) > self.limit:
            self._head = bytes(self._partial[:EDGE_BYTES])
        if self._head is not None:
            del self._partial[:-EDGE_BYTES]


class WorkerLine(msgspec.Struct, gc=False):
    """One line from a worker.

    The members have the type `object`, so that a value of the wrong type fails its own job with a
    clear error. Otherwise the line would be skipped, and the job would wait for its timeout.
    """

    id: str | None = None  # A line without an id is about the worker itself.
    concurrency: object = None
    result: object = UNSET
    error: object = UNSET
    result_base64: object = UNSET
    result_file: object = None
    not_started: object = UNSET
    cancelled: object = UNSET
    unknown: object = UNSET
    retry: object = UNSET
    handle: object = UNSET
    log: object = UNSET
    charge: object = None
    progress: object = UNSET
    text: object = ""
    output: object = UNSET
    output_base64: object = UNSET
    ask: object = UNSET
    buy: object = UNSET
    call: object = 0

    @property
    def stated_concurrency(self) -> int | None:
        """How many tasks the worker can hold. A worker that states 0 is still loading."""
        return self.concurrency if type(self.concurrency) is int and self.concurrency >= 0 else None

    @property
    def is_answer(self) -> bool:
        """Whether the line ends its job. A note of progress, for example, does not."""
        if self.result is not UNSET or self.error is not UNSET or self.result_file:
            return True
        others = self.result_base64, self.not_started, self.cancelled, self.unknown, self.retry
        return any(isinstance(value, str) for value in (*others, self.handle))

    def events(self) -> list[JobEvent | CallResult] | str:
        """Return what a line that is no answer reports, or else what is wrong with the line.

        A call that cannot be made is returned as its result, since the worker waits for one.
        """
        events: list[JobEvent | CallResult] = []
        if isinstance(self.output, str):
            events.append(Output(self.output.encode(errors="replace")))
        if isinstance(self.output_base64, str):
            try:
                events.append(Output(b64decode(self.output_base64, validate=True)))
            except ValueError:
                return 'has an "output_base64" that is not base64'
        if self.progress is not UNSET:
            fraction = self.progress
            if not (fraction is None or (isinstance(fraction, int | float) and 0 <= fraction <= 1)):
                return 'has a "progress" that is neither null nor a number from 0 to 1'
            text = (
                _truncated(self.text, MAX_PROGRESS_TEXT_BYTES) if isinstance(self.text, str) else ""
            )
            events.append(Progress(None if fraction is None else float(fraction), text))
        if self.ask is not UNSET or self.buy is not UNSET:
            if type(self.call) is not int or not 0 <= self.call < 2**53:
                return 'has a "call" that is not a whole number'
            is_question = self.ask is not UNSET
            events.append(_ask(self.call, self.ask) if is_question else _buy(self.call, self.buy))
        return events or 'has neither "result" nor "error"'

    @property
    def _has_result(self) -> bool:
        return (
            bool(self.result_file)
            or isinstance(self.result_base64, str)
            or self.result not in (None, UNSET)
        )

    def outcome(self, job: Job) -> Outcome:
        outcome = self._outcome(job)
        if self.charge is not None:
            parts = self.charge if isinstance(self.charge, list) else [self.charge]
            outcome = replace(outcome, charge=tuple(map(_amount_text, parts)))
        if isinstance(self.log, str) and self.log:
            log = self.log.encode(errors="replace")[-MAX_ERROR_BYTES:].decode(errors="ignore")
            outcome = replace(outcome, log=f"{outcome.log}: {log}" if outcome.log else log)
        if job.program.reattach and (outcome.kind != "lost" or isinstance(self.unknown, str)):
            return replace(outcome, final=True)
        return outcome

    def _outcome(self, job: Job) -> Outcome:
        if self.error is not UNSET:
            if isinstance(self.error, str) and (self.error or not self._has_result):
                return Outcome(
                    "failed", error=_truncated(self.error) or "the worker gave an empty error"
                )
            if self.error not in (None, ""):
                return Outcome("failed", error="the worker gave an error that is not a string")
        if self.result_file:
            if job.result_file is None:
                return Outcome(
                    "failed", error="the worker gave a result_file, and was offered none"
                )
            return Outcome("completed", in_file=True)
        if isinstance(self.result, str):
            try:
                return _completed(job, self.result.encode())
            except UnicodeEncodeError:
                return Outcome("failed", error="the worker gave a result that is not valid UTF-8")
        if isinstance(self.result_base64, str):
            try:
                return _completed(job, b64decode(self.result_base64, validate=True))
            except ValueError:
                return Outcome("failed", error="the worker gave a result that is not base64")
        if isinstance(self.not_started, str):
            return Outcome(
                "not_started", error=_truncated(self.not_started) or "the task was not started"
            )
        if isinstance(self.cancelled, str):
            return Outcome("cancelled", log=_truncated(self.cancelled))
        if isinstance(self.handle, str):
            return _handle_outcome(job, self.handle)
        for reason in (self.unknown, self.retry):
            if isinstance(reason, str):
                return Outcome("lost", log=_truncated(reason))
        return Outcome("failed", error="the worker gave a result that is not a string")


def _amount_text(value: object) -> str:
    """Return a part of a charge as text. The provider decides whether the text is an amount."""
    if isinstance(value, float) and value.is_integer():  # Some languages write 100 as 100.0.
        value = int(value)
    return _truncated(
        str(value) if isinstance(value, str | int | float) else "neither text nor a number"
    )


def _truncated(text: str, max_bytes: int = MAX_ERROR_BYTES) -> str:
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")


def _is_text(value: object, max_bytes: int) -> TypeGuard[str]:
    return isinstance(value, str) and _truncated(value, max_bytes) == value


def _ask(call: int, question: object) -> Ask | CallResult:
    if _is_text(question, MAX_QUESTION_BYTES):
        return Ask(call, question)
    return CallResult(call, error=f"a question is text of at most {MAX_QUESTION_BYTES} bytes")


def _buy(call: int, wanted: object) -> Buy | CallResult:
    members = wanted if isinstance(wanted, dict) else {}
    peer, service, prompt = members.get("peer"), members.get("service"), members.get("input")
    if not (_is_text(peer, _MAX_NAME_BYTES) and _is_text(service, _MAX_NAME_BYTES)):
        return CallResult(call, error='a purchase needs a "peer" and a "service", both as text')
    if isinstance(prompt, dict):
        with suppress(RecursionError):
            prompt = json.dumps(prompt, ensure_ascii=False)
    if not _is_text(prompt, MAX_PROMPT_BYTES):
        why = f'the "input" of a purchase is text or an object, of at most {MAX_PROMPT_BYTES} bytes'
        return CallResult(call, error=why)
    return Buy(call, peer, service, prompt)


def too_long(job: Job) -> Outcome:
    """Return the outcome for a result that is too long to be sent inside a reply."""
    held = replace(job, max_output_bytes=min(job.max_output_bytes, MAX_HELD_OUTPUT_BYTES))
    return replace(outcomes.too_much_output(held), final=job.program.reattach)


def _completed(job: Job, output: bytes) -> Outcome:
    if len(output) > min(job.max_output_bytes, MAX_HELD_OUTPUT_BYTES):
        return too_long(job)
    return Outcome("completed", output)


def _handle_outcome(job: Job, handle: str) -> Outcome:
    if not job.program.reattach:
        return Outcome("lost", log="the worker gave a handle, but `reattach` is not set")
    if not (handle.isprintable() and 0 < len(handle.encode()) <= MAX_HANDLE_BYTES):
        return Outcome("lost", log=f"a handle must be 1 to {MAX_HANDLE_BYTES} bytes, all printable")
    return Outcome("lost", handle=handle)


_LINES = msgspec.json.Decoder(WorkerLine)
_LENIENT = json.JSONDecoder()


def parse_line(line: bytes) -> WorkerLine | str:
    """Return the line's members, or else what is wrong with it, in words that do not quote it."""
    if b"{" not in line:
        return "is not a JSON object"
    try:
        return _LINES.decode(line)
    except (ValueError, RecursionError):
        return _search_line(line.decode(errors="surrogateescape"))


def _search_line(text: str) -> WorkerLine | str:
    """Find an object among other text, such as a progress bar that ended with no newline.

    The object may have bad UTF-8, so that the job to which the object belongs can be failed.
    """
    for part in reversed(text.rsplit("\r", _MAX_OBJECTS_TRIED)):
        position = 0
        for _ in range(_MAX_OBJECTS_TRIED):
            if (start := _OBJECT_START.search(part, position)) is None:
                break
            try:
                members, position = _LENIENT.raw_decode(part, start.start())
            except (ValueError, RecursionError):
                position = start.end()
                continue
            if isinstance(members.get("id"), str) or members.keys() == {"concurrency"}:
                known = members.keys() & WorkerLine.__struct_fields__
                return WorkerLine(**{name: members[name] for name in known})
    return 'is not a JSON object with a string "id"'
