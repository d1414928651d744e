"""Telling a requester that its task has ended, so that the requester need not poll often.

A requester can wait briefly for a quick task with `tally.task.await`. Otherwise this node calls
the requester's `tally.task.ended`. Both are only hints: the requester then asks for the task's
status, and it also polls slowly in case a hint is lost.
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from tallynode.journal.admissions import Admission, Key
from tallynode.journal.values import Owner
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.wire.a2a import extensions
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import BAD_REQUEST, OK, Response

AWAIT_SECS = 0.1
NOTIFY_SECS = 5.0
MAX_NOTIFYING = 1024

_DONE = Response(OK, b"")


class CompletionNotifier:
    """Answers `tally.task.await`, and calls `tally.task.ended` for tasks that nobody awaits."""

    def __init__(self, nursery: trio.Nursery, mesh: Mesh, is_active: Callable[[Key], bool]) -> None:
        self._nursery = nursery
        self._mesh = mesh
        self._is_active = is_active
        self._awaited: dict[Key, trio.Event] = {}
        self._notifying = 0

    async def handle_await(self, request: Request) -> Response:
        try:
            key = Owner.peer(request.peer), extensions.read_task(request.body)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a task id")
        if self._is_active(key) and key not in self._awaited:
            self._awaited[key] = ended = trio.Event()
            try:
                with trio.move_on_after(AWAIT_SECS):
                    await ended.wait()
            finally:
                del self._awaited[key]
        return _DONE

    def status_changed(self, admission: Admission) -> None:
        """Call this when an admission has a new outcome on disk, or its task has a question."""
        if (ended := self._awaited.get(admission.key)) is not None:
            ended.set()
        elif admission.owner.kind == "peer" and self._notifying < MAX_NOTIFYING:
            peer = int.from_bytes(admission.owner.id, "big")
            if self._mesh.announces(peer, extensions.ENDED):
                self._notifying += 1
                self._nursery.start_soon(self._notify, peer, admission.task_id)

    async def _notify(self, peer: int, task_id: str) -> None:
        with suppress(CallFailed):
            body = extensions.write_task(task_id)
            await self._mesh.call(peer, extensions.ENDED, body, timeout=NOTIFY_SECS)
        self._notifying -= 1
