"""Telling a buyer that its task has ended. It is only a hint: the buyer polls too, slowly."""

from contextlib import suppress

import trio

from tallynode.journal.admissions import Admission, Key
from tallynode.journal.values import Owner
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.launch import TaskLauncher
from tallynode.wire.a2a import extensions
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import BAD_REQUEST, OK, Response

AWAIT_SECS = 0.1
TELL_SECS = 5.0
MAX_TELLING = 1024

_DONE = Response(OK, b"")


class CompletionNotifier:
    def __init__(self, nursery: trio.Nursery, mesh: Mesh, runner: TaskLauncher) -> None:
        self._nursery = nursery
        self._mesh = mesh
        self._runner = runner
        self._awaited: dict[Key, trio.Event] = {}
        self._telling = 0

    async def handle_await(self, request: Request) -> Response:
        try:
            key = Owner.peer(request.peer), extensions.read_task(request.body)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a task id")
        if self._runner.is_active(key) and key not in self._awaited:
            self._awaited[key] = ended = trio.Event()
            try:
                with trio.move_on_after(AWAIT_SECS):
                    await ended.wait()
            finally:
                del self._awaited[key]
        return _DONE

    def task_ended(self, new: Admission) -> None:
        if (ended := self._awaited.get(new.key)) is not None:
            ended.set()
        elif new.owner.kind == "peer" and self._telling < MAX_TELLING:
            peer = int.from_bytes(new.owner.id, "big")
            if self._mesh.announces(peer, extensions.ENDED):
                self._telling += 1
                self._nursery.start_soon(self._tell, peer, new.task_id)

    async def _tell(self, peer: int, task_id: str) -> None:
        with suppress(CallFailed):
            body = extensions.write_task(task_id)
            await self._mesh.call(peer, extensions.ENDED, body, timeout=TELL_SECS)
        self._telling -= 1
