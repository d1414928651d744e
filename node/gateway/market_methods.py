"""The JSON-RPC methods of A2A for market tasks, and the download of a task's files."""

from contextlib import aclosing
from typing import Any

import trio
from starlette.types import Scope, Send

from tallynode.client import purchases
from tallynode.node.gateway import market_documents as documents
from tallynode.node.gateway import methods, protocol
from tallynode.node.gateway.market_tasks import MarketTasks
from tallynode.node.gateway.methods import Events
from tallynode.node.gateway.protocol import (
    Code,
    Json,
    ListTasks,
    RpcError,
    SendRequest,
    TaskRequest,
    TaskState,
)
from tallynode.node.support.aio import backoff
from tallynode.node.support.web import send_download
from tallynode.wire.a2a.reasons import MARKET_PREFIX
from tallynode.wire.admin.market_requests import MAX_NUMBER
from tallynode.wire.admin.market_views import MarketTaskView, Thread


def _metadata(request: SendRequest) -> Json:
    return (request.metadata or {}) | (request.message.metadata or {})


def is_for_market(method: str, params: Any) -> bool:
    """Return whether a request names a market task, or names the market's skill."""
    if method in ("SendMessage", "SendStreamingMessage"):
        request = protocol.read(params, SendRequest)
        is_named = _metadata(request).get("skill") == documents.SKILL_ID
        return is_named or request.message.task_id.startswith(MARKET_PREFIX)
    if method in ("GetTask", "CancelTask", "SubscribeToTask"):
        return protocol.read(params, TaskRequest).id.startswith(MARKET_PREFIX)
    return False


def _page_position(task: MarketTaskView) -> str:
    return f"{task.updated_at:020}.{task.id.removeprefix(MARKET_PREFIX)}"


class MarketMethods:
    """Handles the requests about market tasks, as `A2aMethods` handles those about purchases."""

    def __init__(self, tasks: MarketTasks) -> None:
        self._tasks = tasks

    async def call(self, method: str, params: Any) -> Json:
        match method:
            case "SendMessage":
                request = protocol.read(params, SendRequest)
                task = await self._accept_message(request)
                waits = not request.configuration.return_immediately
                pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
                while waits and documents.state(task) in protocol.ACTIVE:
                    await trio.sleep(next(pauses))
                    task = await self._latest(task)
                return {"task": await self._document(task, request.configuration.history_length)}
            case "GetTask":
                one = protocol.read(params, TaskRequest)
                return await self._document(await self._tasks.read(one.id), one.history_length)
            case "CancelTask":
                await self._tasks.cancel(task_id := protocol.read(params, TaskRequest).id)
                return await self._document(await self._tasks.read(task_id), 0)
            case "ListTasks":
                return await self._list(protocol.read(params, ListTasks))
        raise methods.unsupported(method)

    async def stream(self, method: str, params: Any) -> Events:
        if sent := method == "SendStreamingMessage":
            request = protocol.read(params, SendRequest)
            task = await self._accept_message(request)
            history_length = request.configuration.history_length
        else:
            task, history_length = (
                await self._tasks.read(protocol.read(params, TaskRequest).id),
                None,
            )
            if task.state in protocol.TERMINAL:
                raise RpcError(Code.UNSUPPORTED_OPERATION, f"the task is {task.state}; use GetTask")
        yield {"task": await self._document(task, history_length)}
        last = (*protocol.TERMINAL, TaskState.INPUT_REQUIRED) if sent else protocol.TERMINAL
        pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
        while documents.state(task) not in last:
            await trio.sleep(next(pauses))
            old, task = task, await self._latest(task)
            if documents.metadata(task) == documents.metadata(old):
                yield None
                continue
            names = {"taskId": task.id, "contextId": task.id}
            contents = await self._tasks.contents(task, old.version)
            for artifact in documents.artifacts(task, contents, old.version):
                yield {"artifactUpdate": names | {"artifact": artifact, "lastChunk": True}}
            status, metadata = documents.status(task, contents), documents.metadata(task)
            yield {"statusUpdate": names | {"status": status, "metadata": metadata}}

    async def download(self, task_id: str, entry: int, scope: Scope, send: Send) -> None:
        """Send the file of a thread entry. Raises RpcError before any byte if there is none."""
        found = (await self._tasks.read(task_id, max(entry - 1, 0), peek=True)).thread
        if not found or found[0].number != entry or (size := found[0].artifact_bytes) is None:
            raise RpcError(Code.INVALID_PARAMS, "the task has no such file", 404)
        async with aclosing(self._tasks.pieces(task_id, entry, size)) as pieces:
            await send_download(scope, send, found[0].artifact_name or "file", size, pieces)

    async def _accept_message(self, request: SendRequest) -> Thread:
        methods.check_message(request)
        return await self._tasks.read(await self._tasks.send(request.message, _metadata(request)))

    async def _latest(self, seen: Thread) -> Thread:
        task = await self._tasks.read(seen.id, seen.version)
        task.thread = seen.thread + task.thread
        return task

    async def _document(
        self, task: Thread, history_length: int | None, with_artifacts: bool = True
    ) -> Json:
        contents = await self._tasks.contents(task, 0 if with_artifacts else None)
        document: Json = {
            "id": task.id,
            "contextId": task.id,
            "status": documents.status(task, contents),
            "metadata": documents.metadata(task),
        }
        if history_length != 0:
            document["history"] = documents.history(task, contents)[-(history_length or 0) :]
        if with_artifacts:
            document["artifacts"] = documents.artifacts(task, contents)
        return document

    async def _has_state(self, task: MarketTaskView, wanted: TaskState) -> bool:
        if wanted is TaskState.UNSPECIFIED or not task.allowed_actions:
            return wanted in (TaskState.UNSPECIFIED, task.state)
        last_entry = min(max(task.version - 1, 0), MAX_NUMBER)
        return documents.state(await self._tasks.read(task.id, last_entry, peek=True)) == wanted

    async def _list(self, asked: ListTasks) -> Json:
        since = asked.status_timestamp_after.timestamp() if asked.status_timestamp_after else 0
        found = [
            task
            for task in sorted(await self._tasks.newest(), key=_page_position, reverse=True)
            if asked.context_id in ("", task.id)
            and task.updated_at >= since
            and await self._has_state(task, asked.status)
        ]
        rest = [task for task in found if _page_position(task) < (asked.page_token or "a")]
        # With their artifacts, a few tasks can already fill a reply.
        page = rest[: min(asked.page_size, 4) if asked.include_artifacts else asked.page_size]
        threads = [await self._tasks.read(task.id, peek=True) for task in page]
        return {
            "tasks": [
                await self._document(task, asked.history_length, asked.include_artifacts)
                for task in threads
            ],
            "nextPageToken": _page_position(page[-1]) if len(page) < len(rest) else "",
            "pageSize": asked.page_size,
            "totalSize": len(found),
        }
