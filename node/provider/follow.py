"""The RPC services through which a requester follows its running task and answers its questions."""

import trio
from blake3 import blake3

from tallynode.journal.admissions import Key
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.access.guard import Access, owned
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.live import LiveTask
from tallynode.node.provider.store import AdmissionStore
from tallynode.wire.a2a import live
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import BACKPRESSURE, BAD_REQUEST, OK, Response

_UNREADABLE = Response(BACKPRESSURE, b"the journal is unavailable; try again")


class FollowServices:
    """Answers `tally.task.follow` and `tally.task.reply`. Both handlers raise Denied."""

    def __init__(self, store: AdmissionStore, tasks: TaskLauncher, access: Access) -> None:
        self._store = store
        self._tasks = tasks
        self._access = access

    async def handle_follow(self, request: Request) -> Response:
        try:
            wanted = load(request.body, live.FollowRequest)
            _, task = self._owned_task(request, wanted.task_id)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a request to follow a task")
        except JournalUnavailable:
            return _UNREADABLE
        if task is None:
            return Response(OK, dump(None))
        with trio.move_on_after(live.WAIT_SECS if wanted.wait else 0):
            while (news := task.news(wanted.position, for_buyer=True)) is None:
                await task.wait_for_change()
        return Response(OK, dump(news or live.News()))

    async def handle_reply(self, request: Request) -> Response:
        try:
            reply = load(request.body, live.ReplyRequest)
            key, task = self._owned_task(request, reply.task_id)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a reply to a question")
        except JournalUnavailable:
            return _UNREADABLE
        if len(text := reply.text.encode()) > live.MAX_REPLY_BYTES:
            return Response(BAD_REQUEST, b"a reply has at most %d bytes" % live.MAX_REPLY_BYTES)
        self._tasks.take_reply(key, reply.number, reply.text)
        if task is None or reply.number not in task.replies:
            return Response(OK, dump("no_question"))
        is_same = task.replies[reply.number] == blake3(text).digest()
        return Response(OK, dump("taken" if is_same else "other_reply"))

    def _owned_task(self, request: Request, task_id: str) -> tuple[Key, LiveTask | None]:
        caller = self._access.checked_caller(request)
        key = caller.owner, task_id
        return key, self._tasks.live.get(key) if owned(caller, self._store.get(key)) else None
