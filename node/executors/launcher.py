"""The interface through which the daemon runs programs, and the values that cross it.

The values are Structs because they are also sent over the socket to the runner.
"""

from typing import Literal, Protocol

import trio
from msgspec import Struct

MAX_HELD_OUTPUT_BYTES = 64 << 20  # The most output that is held in memory. More must be a file.


class Program(Struct, frozen=True, kw_only=True):
    """How to start a service's command or worker. Equal programs share one pool of workers."""

    kind: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: str
    max_memory_bytes: int | None = None
    processes: int = 1
    # The worker passes its tasks to another system, where they outlive this daemon. Cancelling a
    # job then withdraws only that one request; a job with the verb `abort` ends the work itself.
    reattach: bool = False
    secrets: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        """Leave the secrets out, so that they cannot reach a log or a traceback."""
        return f"<Program {self.kind} {self.argv!r} in {self.directory!r}>"


class Attachment(Struct, frozen=True):
    """One of a task's input files, as the program is told of it."""

    ref: str
    name: str
    path: str
    bytes: int


class Job(Struct, frozen=True, kw_only=True):
    """One request to a program, which is usually the request to run a task."""

    program: Program
    id: str  # The admission id. Two requesters may choose the same `task_id`, but never share this.
    task_id: str
    service: str
    revision: str
    prompt: str
    context_refs: tuple[str, ...]
    tags: tuple[str, ...]
    timeout_secs: int
    max_output_bytes: int
    attachments: tuple[Attachment, ...] = ()
    result_file: str | None = None  # The path to which a large output is written.
    verb: Literal["run", "attach", "abort", "health"] = "run"  # Only `run` starts work.
    # The last three fields are for a program with `reattach`. The times are in Unix seconds.
    handle: str | None = None
    started_at: int = 0
    deadline: int = 0


class Outcome(Struct, frozen=True):
    """How a job ended.

    The kind `not_started` promises that none of the work was done. The kind `lost` means that a
    program received the job, and that nobody knows whether the work was done.
    """

    kind: Literal["completed", "failed", "cancelled", "not_started", "lost"]
    output: bytes = b""  # The whole output, including any final newline.
    error: str = ""  # The requester reads this, so it has no paths and nothing from standard error.
    log: str = ""  # The operator reads this: the end of standard error, or why nothing started.
    unseen: bool = False  # The job was cancelled before any program received it.
    in_file: bool = False  # The output is in the job's `result_file`.
    # With the kind `lost`: the work continues in another system, which knows it by this name.
    handle: str | None = None
    # A program with `reattach` reported this outcome itself, so asking again would not change it.
    final: bool = False


class Answer(Struct, frozen=True):
    """The yes or no of a hook, such as a preflight, with the text that the hook printed."""

    ok: bool
    text: str


class NoAnswer(Exception):
    """A hook said neither yes nor no, because it could not start, was killed or timed out."""


class Launcher(Protocol):
    """Runs tasks and hooks."""

    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        """Run a job at most once, until the job ends or times out, or `cancel` is set."""

    async def ask(self, argv: tuple[str, ...], directory: str, document: bytes) -> Answer:
        """Run a hook with `document` as its standard input. Raises NoAnswer."""

    def keep(self, programs: frozenset[Program]) -> None:
        """Keep workers running for the catalog's programs. Other workers stop when idle."""
