"""Acting on what a running task reports, and serving its calls: questions and purchases."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import trio
from attrs import Factory, define, frozen
from blake3 import blake3

from tallynode.journal.admissions import Admission, ExecutorSpec
from tallynode.journal.values import SECOND
from tallynode.node.executors.launcher import (
    Ask,
    Began,
    Buy,
    CallResult,
    JobEvent,
    Launcher,
    Log,
    Output,
    Progress,
)
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.provider.live import LiveTask
from tallynode.wire.a2a import live

MAX_QUESTIONS = 100
UNANSWERED = "the buyer left a question unanswered"


class Purchaser(Protocol):
    """Buys for tasks. The requester does this work, and the provider may not import it."""

    def buy(
        self, parent: Admission, spec: ExecutorSpec, call: Buy, done: Callable[[CallResult], None]
    ) -> None:
        """Begin a purchase, and pass its result or its error to `done`."""

    def task_ended(self, parent: Admission) -> None:
        """Cancel the purchases that a task has left unfinished. Its outcome is on disk."""


@frozen(kw_only=True)
class CallServices:
    """The parts of the node that serve the calls of all tasks."""

    nursery: trio.Nursery
    mesh: Mesh
    launcher: Launcher
    purchaser: Purchaser
    now_ns: Callable[[], int]
    on_question: Callable[[Admission], None]


@define(eq=False)
class RunningTask:
    """The daemon's side of one task while the task runs. Setting `cancel` asks the task to end."""

    _services: CallServices
    _admission: Admission
    _spec: ExecutorSpec
    live: LiveTask
    cancel: trio.Event = Factory(trio.Event)
    is_unanswered: bool = False  # A question expired, which counts as the buyer's cancel.
    # External work may report nothing, and then counts from here.
    _began_at: float = Factory(trio.current_time)
    _question_secs: float = 0.0  # How long the task has waited for the buyer's replies.
    _last_output_secs: float = 0.0  # How long the task had worked when it last wrote output.
    _wait_for_reply: trio.CancelScope | None = None
    _reply: str | None = None
    _buyer_announced_replies: bool = False

    def __attrs_post_init__(self) -> None:
        # This is noted at the launch, so that a buyer gains no refund by leaving before a question.
        if (peer := self._peer) is not None:
            self._buyer_announced_replies = self._services.mesh.announces(peer, live.REPLY)

    @property
    def _peer(self) -> int | None:
        owner = self._admission.owner
        return int.from_bytes(owner.id, "big") if owner.kind == "peer" else None

    @property
    def ran_secs(self) -> float:
        return min(trio.current_time() - self._began_at, self._spec.timeout_secs)

    @property
    def time_share_at_last_output(self) -> float:
        """The share of its timeout that the task had used when the task last wrote output."""
        return min(1.0, max(0.0, self._last_output_secs / self._spec.timeout_secs))

    def report(self, event: JobEvent) -> None:
        match event:
            case Began():
                self._began_at = trio.current_time()
            case Progress():
                self.live.add_progress(event.fraction, event.text)
            case Output():
                self._last_output_secs = trio.current_time() - self._began_at - self._question_secs
                self.live.add_output(event.data)
            case Log():
                self.live.add_log(event.text)
            case Ask() if self._wait_for_reply is not None:
                self._respond(CallResult(event.call, error="another question is still open"))
            case Ask() if len(self.live.replies) >= MAX_QUESTIONS:
                why = f"a task may ask at most {MAX_QUESTIONS} questions"
                self._respond(CallResult(event.call, error=why))
            case Ask():
                self._wait_for_reply = scope = trio.CancelScope()
                self._services.nursery.start_soon(self._ask, event, scope)
            case Buy():
                self._services.purchaser.buy(self._admission, self._spec, event, self._respond)

    def take_reply(self, number: int, text: str) -> None:
        """Give the buyer's reply to the task, if the question of that number is open."""
        question, scope = self.live.question, self._wait_for_reply
        if question and question.number == number and scope and not scope.cancel_called:
            self.live.replies[number], self.live.question = blake3(text.encode()).digest(), None
            self._reply = text
            scope.cancel()

    def drop_question(self) -> None:
        """Call this when a job has ended, because no program is left to take a reply."""
        if self._wait_for_reply is not None:
            self._wait_for_reply.cancel()
        self.live.question = self._wait_for_reply = self._reply = None

    def _respond(self, result: CallResult) -> None:
        self._services.launcher.respond(self._admission.admission_id, result)

    async def _ask(self, call: Ask, scope: trio.CancelScope) -> None:
        can_reply, asked_at = True, trio.current_time()
        with scope:
            if can_reply := await self._buyer_can_reply():
                await self._wait_out_question(call.text)
        self._question_secs += trio.current_time() - asked_at
        if self._wait_for_reply is not scope:
            return
        reply = self._reply
        self.drop_question()
        if reply is not None:
            self._respond(CallResult(call.call, reply.encode()))
        elif can_reply:
            self.is_unanswered = not self.cancel.is_set()
            self.cancel.set()
        else:
            why = "the task has a question, and this buyer's node cannot answer questions"
            self._respond(CallResult(call.call, error=why))

    async def _wait_out_question(self, text: str) -> None:
        """Show the question to the buyer until the question expires."""
        now, secs = self._services.now_ns() / SECOND, float(self._spec.timeout_secs)
        if (run := self._admission.external_run) is not None:
            # A local task's timeout is paused during a question, but the timeout of work on an
            # external server is not. The question must therefore expire just before that timeout.
            secs = max(0, run.started_at / SECOND + run.executor_spec.timeout_secs - now - 0.5)
        self.live.question = live.Question(len(self.live.replies) + 1, text, math.floor(now + secs))
        self.live.wake_followers()
        self._services.on_question(self._admission)
        await trio.sleep(secs)

    async def _buyer_can_reply(self) -> bool:
        if self._buyer_announced_replies or (peer := self._peer) is None:
            return self._buyer_announced_replies
        with suppress(CallFailed):  # A task that was resumed after a restart began with no link.
            return await self._services.mesh.supports(peer, live.REPLY)
        return False
