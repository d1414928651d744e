"""The interface through which the daemon runs programs, and the values that cross it.

The values are Structs because they are also sent over the socket to the runner.
"""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import trio
from msgspec import Struct

MAX_HELD_OUTPUT_BYTES = 64 << 20  # The most output that is held in memory. More must be a file.
MAX_LIVE_OUTPUT_BYTES = 1 << 20  # Only this much of a job's output is reported while the job runs.


class Sandbox(Struct, frozen=True, kw_only=True):
    """What the config says about the files of one service. The paths are absolute."""

    name: str  # The service's own directories have this name.
    node_directory: str
    config_name: str
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # Secrets, and the files of other services.
    protected: tuple[str, ...] = ()  # Programs that run outside any sandbox, and must not change.


class Program(Struct, frozen=True, kw_only=True):
    """How to start a command, a worker or a hook. Equal programs share one pool of workers."""

    kind: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: str
    max_memory_bytes: int | None = None
    processes: int = 1
    concurrency: int | None = None  # The most tasks that one worker process holds at a time.
    # This changes with the program's files and revisions, so that new code gets new processes.
    version: str = ""
    # The worker passes its tasks to another system, where they outlive this daemon. Cancelling a
    # job then withdraws only that one request; a job with the verb `abort` ends the work itself.
    reattach: bool = False
    secrets: tuple[tuple[str, str], ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    sandbox: Sandbox | None = None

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
    timeout_secs: int  # A task's time runs from the moment at which a program begins the task.
    max_output_bytes: int
    attachments: tuple[Attachment, ...] = ()
    result_file: str | None = None  # The path to which a large output is written.
    # Only `run` starts work.
    verb: Literal["run", "attach", "abort", "health", "schema"] = "run"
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
    # With the kind `lost`: this node ended the job, and neither the program nor its input did.
    stopped: bool = False
    in_file: bool = False  # The output is in the job's `result_file`.
    # With the kind `lost`: the work continues in another system, which knows it by this name.
    handle: str | None = None
    # A program with `reattach` reported this outcome itself, so asking again would not change it.
    final: bool = False
    charge: tuple[str, ...] | None = None  # The amounts that the task says it used, to be added up.
    limit: Literal["time", "output"] | None = None  # The job failed by reaching this limit.

    @property
    def never_began(self) -> bool:
        """Whether none of the job's work was done."""
        return self.kind == "not_started" or self.unseen


class Began(Struct, frozen=True, tag=True):
    """A program has read the job. Until then, setting `cancel` withdraws the job unseen."""


class Progress(Struct, frozen=True, tag=True):
    """The program has said how far it has come. `fraction` is from 0 to 1."""

    fraction: float | None
    text: str


class Output(Struct, frozen=True, tag=True):
    """The next part of the job's output."""

    data: bytes


class Log(Struct, frozen=True, tag=True):
    """The next part of the program's standard error. All the jobs of a worker get the same text."""

    text: str


class Ask(Struct, frozen=True, tag=True):
    """The program has a question for the requester. The job's time stops until the result."""

    call: int  # The program's own number for this call, which the call's result repeats.
    text: str


class Buy(Struct, frozen=True, tag=True):
    """The program wants to buy a task from another node."""

    call: int
    peer: str
    service: str
    prompt: str


class CallResult(Struct, frozen=True):
    """The reply to an `Ask` or the result of a `Buy`, or else the reason why there is none."""

    call: int
    data: bytes = b""
    error: str | None = None


# What a launcher reports about a job before the job's outcome.
JobEvent = Began | Progress | Output | Log | Ask | Buy
Report = Callable[[JobEvent], None]


def ignore_event(event: JobEvent) -> None:
    """The `report` of a caller that waits only for the outcome."""


class ProgramState(Struct, frozen=True):
    """Whether a program could begin a job. The `error` of a failing program is for the operator."""

    kind: Literal["loading", "ready", "failing"]
    error: str | None = None


LOADING = ProgramState("loading")
READY = ProgramState("ready")


class ProgramStates:
    """The state of each program. A program that is not in the catalog counts as ready."""

    def __init__(self) -> None:
        self._not_ready: dict[Program, ProgramState] = {}
        self._changed = trio.Event()

    @property
    def not_ready(self) -> Mapping[Program, ProgramState]:
        return self._not_ready

    def get(self, program: Program) -> ProgramState:
        return self._not_ready.get(program, READY)

    def set(self, program: Program, state: ProgramState) -> None:
        if state == self.get(program):
            return
        if state == READY:
            del self._not_ready[program]
        else:
            self._not_ready[program] = state
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self) -> None:
        await self._changed.wait()


class Answer(Struct, frozen=True):
    """The yes or no of a hook, such as a preflight, with the text that the hook printed."""

    ok: bool
    text: str


class NoAnswer(Exception):
    """A hook said neither yes nor no, because it could not start, was killed or timed out."""


class Launcher(Protocol):
    """Runs tasks and hooks."""

    states: ProgramStates

    async def run(self, job: Job, cancel: trio.Event, report: Report = ignore_event) -> Outcome:
        """Run a job at most once, until the job ends or times out, or `cancel` is set.

        The job first waits until a program can begin it.
        """

    def respond(self, job_id: str, result: CallResult) -> None:
        """Give a job the result of its call. This does nothing if the job has ended."""

    async def ask(self, program: Program, document: bytes) -> Answer:
        """Run a hook with `document` as its standard input. Raises NoAnswer."""

    def keep(self, programs: frozenset[Program]) -> None:
        """Keep workers running for the catalog's programs. Other workers stop when idle."""
