"""The seam between the daemon and whatever runs programs for it."""

from typing import Literal, Protocol

import trio
from attrs import field, frozen

MAX_HELD_OUTPUT_BYTES = 64 << 20  # A larger output can only be a file.


@frozen(kw_only=True)
class Program:
    kind: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: str
    max_memory_bytes: int | None = None
    processes: int = 1
    reattach: bool = False  # Its work goes on elsewhere, so a cancel only withdraws a request.
    secrets: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@frozen
class Attachment:
    ref: str
    name: str
    path: str
    bytes: int


@frozen(kw_only=True)
class Job:
    program: Program
    id: str  # The admission id: unlike `task_id`, no two owners share one.
    task_id: str
    service: str
    revision: str
    prompt: str
    context_refs: tuple[str, ...]
    tags: tuple[str, ...]
    timeout_secs: int
    max_output_bytes: int
    attachments: tuple[Attachment, ...] = ()
    result_file: str | None = None  # Where a large output goes.
    verb: Literal["run", "attach", "abort", "health"] = "run"  # Only `run` starts work.
    # For a program that re-attaches. The times are Unix seconds.
    handle: str | None = None
    started_at: int = 0
    deadline: int = 0


@frozen
class Outcome:
    """How a job ended.

    `not_started` promises that no program saw the job. `lost` means that one did, and nobody
    knows what came of it.
    """

    kind: Literal["completed", "failed", "cancelled", "not_started", "lost"]
    output: bytes = b""  # Whole, with any final newline.
    error: str = ""  # For the buyer: no paths, and nothing from standard error.
    log: str = ""  # For the operator: the end of standard error, or why nothing started.
    unseen: bool = False  # It was cancelled before any program saw it.
    in_file: bool = False  # The output is the job's `result_file`.
    handle: str | None = None  # It is `lost` to this call, and goes on under this name.
    final: bool = False  # A program that re-attaches has said so, and asking again is of no use.


@frozen
class Answer:
    """What a short helper program, such as a preflight, said."""

    ok: bool
    text: str


class NoAnswer(Exception):
    """A helper program could not start, was killed or took too long: neither yes nor no."""


class Launcher(Protocol):
    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        """Run a job at most once, until it ends, times out or `cancel` is set."""

    async def ask(self, argv: tuple[str, ...], directory: str, document: bytes) -> Answer:
        """Run a helper program with `document` as its input. Raises NoAnswer."""

    def keep(self, programs: frozenset[Program]) -> None:
        """Name the programs of the catalog. Other workers stop once they are idle."""
