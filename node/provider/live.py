"""What each running task has reported so far: its progress, its partial output and its log.

All of this is in memory only, so a report costs no write to the journal. A task that has ended is
kept for a short time, for a follower that is behind or has lost its link.
"""

from collections import deque

import trio
from attrs import Factory, define

from tallynode.journal.admissions import Key
from tallynode.node.executors.launcher import MAX_LIVE_OUTPUT_BYTES
from tallynode.wire.a2a.live import (
    MAX_CHUNK_BYTES,
    MAX_PROGRESS_NOTES,
    EventMaker,
    News,
    Position,
    ProgressNote,
    Question,
)
from tallynode.wire.admin.follow import LogEvent, QuestionEvent, Update

MAX_LOG_CHARS = 64 << 10
KEPT_SECS = 120.0
MAX_KEPT_TASKS = 1024
MAX_KEPT_BYTES = 32 << 20


@define(eq=False)
class LiveTask:
    """The reports of one task. Only the start of the output and the end of the log are held."""

    output: bytearray = Factory(bytearray)
    progress: deque[ProgressNote] = Factory(lambda: deque(maxlen=MAX_PROGRESS_NOTES))
    log: str = ""
    log_end: int = 0  # The number of characters that were ever added to the log.
    question: Question | None = None
    replies: dict[int, bytes] = Factory(dict)  # The hash of each reply, by its question's number.
    read_bytes: int = 0  # How much of the output the buyer has been sent.
    is_withheld: bool = False  # The buyer is sent no output.
    ended_at: float | None = None
    _repeated_bytes: int = 0
    _followers: trio.lowlevel.ParkingLot = Factory(trio.lowlevel.ParkingLot)

    def add_progress(self, fraction: float | None, text: str) -> None:
        number = self.progress[-1].number + 1 if self.progress else 1
        self.progress.append(ProgressNote(number, len(self.output), fraction, text))
        self.wake_followers()

    def add_output(self, data: bytes) -> None:
        repeated = min(len(data), self._repeated_bytes)
        self._repeated_bytes -= repeated
        self.output += data[repeated:][: MAX_LIVE_OUTPUT_BYTES - len(self.output)]
        self.wake_followers()

    def expect_output_again(self) -> None:
        """Note that the program will write its output from the start, as each `attach` does."""
        self._repeated_bytes = len(self.output)

    def add_log(self, text: str) -> None:
        self.log = (self.log + text)[-MAX_LOG_CHARS:]
        self.log_end += len(text)
        self.wake_followers()

    def wake_followers(self) -> None:
        self._followers.unpark_all()

    async def wait_for_change(self) -> None:
        await self._followers.park()

    @property
    def size(self) -> int:
        return len(self.output) + len(self.log) + sum(len(note.text) for note in self.progress)

    def news(self, position: Position, *, for_buyer: bool) -> News | None:
        """Return what follows the position, or None if nothing does yet."""
        output, has_more = b"", False
        notes = tuple(self.progress)
        # A position beyond the last note is from before a restart, which began the numbers again.
        if notes and position.progress <= notes[-1].number:
            notes = tuple(note for note in notes if note.number > position.progress)
        if position.offset is not None and not (for_buyer and self.is_withheld):
            end = position.offset + MAX_CHUNK_BYTES
            output, has_more = bytes(self.output[position.offset : end]), end < len(self.output)
            notes = tuple(note for note in notes if note.offset <= end)
            if for_buyer and output:
                self.read_bytes = max(self.read_bytes, position.offset + len(output))
        is_last = self.ended_at is not None and not has_more
        return News(output, notes, is_last) if output or notes or is_last else None


class LiveTasks:
    """The reports of every running task, and of the tasks that ended last."""

    def __init__(self) -> None:
        self._running: dict[Key, LiveTask] = {}
        self._ended: dict[Key, LiveTask] = {}  # The oldest is first.
        self._ended_bytes = 0

    @property
    def running(self) -> list[Key]:
        return list(self._running)

    def get(self, key: Key) -> LiveTask | None:
        return self._running.get(key) or self._ended.get(key)

    def open(self, key: Key) -> LiveTask:
        self._running[key] = task = LiveTask()
        return task

    def close(self, key: Key) -> None:
        """Call this when the task's outcome is on disk."""
        task = self._running.pop(key)
        task.ended_at = now = trio.current_time()
        task.wake_followers()
        if task.output or task.progress or task.log or task.replies:
            self._ended[key] = task
            self._ended_bytes += task.size
        while self._ended:
            oldest_key, oldest = next(iter(self._ended.items()))
            is_over = len(self._ended) > MAX_KEPT_TASKS or self._ended_bytes > MAX_KEPT_BYTES
            if not is_over and now - (oldest.ended_at or 0) < KEPT_SECS:
                break
            self._ended_bytes -= self._ended.pop(oldest_key).size


class TaskFollower:
    """Follows a sold task from inside the daemon, for the operator or for the task's buyer."""

    def __init__(self, task: LiveTask | None, *, as_buyer: bool) -> None:
        self._task = task
        self._as_buyer = as_buyer
        self._maker = EventMaker()
        self._log_position = 0
        self._question: Question | None = None

    async def next(self) -> list[Update | LogEvent]:
        """Wait for more events. An empty list means that the task has ended, or is not running."""
        await trio.lowlevel.checkpoint()
        while (task := self._task) is not None:
            news = task.news(self._maker.position, for_buyer=self._as_buyer)
            events: list[Update | LogEvent] = [*self._maker.events(news)] if news else []
            if not self._as_buyer and (unread := task.log_end - self._log_position):
                events.append(LogEvent(task.log[-unread:]))
                self._log_position = task.log_end
            if (asked := task.question) not in (None, self._question) and asked:
                events.append(QuestionEvent(asked.number, asked.text, asked.expires_at))
                self._question = asked
            if news and news.is_last:
                self._task = None
            if events:
                return events
            if news is None:
                await task.wait_for_change()
        return []
