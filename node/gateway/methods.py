"""The JSON-RPC methods of A2A. Each returns one result, or a stream of results."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from tallynode.node.gateway import outcomes, protocol
from tallynode.node.gateway.partial_output import TurnStream
from tallynode.node.gateway.protocol import (
    Code,
    Json,
    ListTasks,
    RpcError,
    SendRequest,
    TaskRequest,
    TaskState,
)
from tallynode.node.gateway.skills import Skill
from tallynode.node.gateway.tasks import GatewayTasks, TaskSnapshot
from tallynode.wire import json_codec
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent

# A stream yields None when nothing has changed, so that its reader can send a keep-alive.
Events = AsyncGenerator[Json | None, None]

STREAMING = ("SendStreamingMessage", "SubscribeToTask")
MAX_PAGE_BYTES = 16 << 20

_NO_PUSH = "this agent sends no push notifications; use SubscribeToTask"
_PUSH = (
    *(f"{verb}TaskPushNotificationConfig" for verb in ("Create", "Get", "Delete")),
    "ListTaskPushNotificationConfigs",
)


def may_wait(method: str, params: Any) -> bool:
    """Return whether the request may hold its connection until the task ends."""
    if method == "SendMessage":
        return not protocol.read(params, SendRequest).configuration.return_immediately
    return method in STREAMING


def unsupported(method: str) -> RpcError:
    if method == "GetExtendedAgentCard":
        return RpcError(Code.UNSUPPORTED_OPERATION, "this agent has no extended card")
    if method in _PUSH:
        return RpcError(Code.PUSH_NOTIFICATION_NOT_SUPPORTED, _NO_PUSH)
    return RpcError(Code.METHOD_NOT_FOUND, f"A2A 1.0 has no method {method[:64]!r}")


def check_message(request: SendRequest) -> None:
    if request.configuration.task_push_notification_config is not None:
        raise RpcError(Code.PUSH_NOTIFICATION_NOT_SUPPORTED, _NO_PUSH)
    if request.message.role != "ROLE_USER":
        raise RpcError(Code.INVALID_PARAMS, "a client's message has the role ROLE_USER")


def _page_position(snapshot: TaskSnapshot) -> str:
    """Return the task's sort key in a list, which also serves as the page token."""
    return f"{snapshot.turn.updated_at:020}.{snapshot.id}"


class A2aMethods:
    """Handles the requests to one URL, which offers either all skills or a single skill."""

    def __init__(self, tasks: GatewayTasks, skills: Mapping[str, Skill], named: str | None) -> None:
        self._tasks = tasks
        self._skills = skills
        self._named = named  # The skill that the URL names.

    async def call(self, method: str, params: Any) -> Json:
        match method:
            case "SendMessage":
                return await self._send(protocol.read(params, SendRequest))
            case "GetTask":
                one = protocol.read(params, TaskRequest)
                return await self._tasks.document(
                    await self._tasks.current(one.id), one.history_length
                )
            case "CancelTask":
                one = protocol.read(params, TaskRequest)
                return await self._tasks.document(await self._tasks.cancel(one.id), 0)
            case "ListTasks":
                return await self._list(protocol.read(params, ListTasks))
        raise unsupported(method)

    async def stream(self, method: str, params: Any) -> Events:
        """Yield a task's events. A request that is refused raises before the first event."""
        if sent := method == "SendStreamingMessage":
            request = protocol.read(params, SendRequest)
            snapshot, history_length = (
                await self._accept_message(request),
                request.configuration.history_length,
            )
        else:
            snapshot, history_length = (
                await self._tasks.current(protocol.read(params, TaskRequest).id),
                None,
            )
            if snapshot.state in protocol.TERMINAL:
                raise RpcError(
                    Code.UNSUPPORTED_OPERATION, f"the task is {snapshot.state}; use GetTask"
                )
        yield {"task": await self._tasks.document(snapshot, history_length)}
        last = (*protocol.TERMINAL, TaskState.INPUT_REQUIRED) if sent else protocol.TERMINAL
        stream = TurnStream(snapshot.turn)
        async with aclosing(self._tasks.live_changes(snapshot)) as changes:
            while snapshot.state not in last:
                new = await anext(changes)
                if isinstance(new, ProgressEvent | OutputEvent):
                    if isinstance(new, OutputEvent) or snapshot.state in protocol.ACTIVE:
                        for event in stream.events(snapshot.turn, new):
                            yield event
                    continue
                if new is None or (new.turn.key, new.outcome) == (
                    snapshot.turn.key,
                    snapshot.outcome,
                ):
                    yield None
                    continue
                snapshot, names = new, {"taskId": new.id, "contextId": new.turn.context}
                if new.turn.key != stream.key:
                    stream = TurnStream(new.turn)
                for artifact in outcomes.artifacts(new.turn, new.outcome):
                    yield stream.last_event(artifact)
                status, metadata = (
                    outcomes.status(new.turn, new.outcome),
                    outcomes.metadata(new.turn),
                )
                yield {"statusUpdate": names | {"status": status, "metadata": metadata}}

    async def _accept_message(self, request: SendRequest) -> TaskSnapshot:
        message = request.message
        check_message(request)
        named = ((request.metadata or {}) | (message.metadata or {})).get("skill", self._named)
        if named is None:
            only = next(iter(self._skills.values())) if len(self._skills) == 1 else None
            return await self._tasks.send(message, only, None)
        if not isinstance(named, str) or named not in self._skills:
            why = f"`metadata.skill` must be one of {', '.join(self._skills)}"
            raise RpcError(Code.INVALID_PARAMS, why)
        return await self._tasks.send(message, self._skills[named], named)

    async def _send(self, request: SendRequest) -> Json:
        snapshot = await self._accept_message(request)
        if not request.configuration.return_immediately:
            async with aclosing(self._tasks.changes(snapshot)) as changes:
                while snapshot.state in protocol.ACTIVE:
                    changed = await anext(changes)
                    snapshot = changed or snapshot
            answer = outcomes.reply(snapshot.turn, snapshot.outcome)
            if answer and snapshot.outcome.is_message and snapshot.turn.number == 0:
                return {"message": replace(answer, metadata=outcomes.metadata(snapshot.turn))}
        return {"task": await self._tasks.document(snapshot, request.configuration.history_length)}

    async def _list(self, asked: ListTasks) -> Json:
        since = asked.status_timestamp_after.timestamp() if asked.status_timestamp_after else 0
        found = [
            snapshot
            for snapshot in sorted(
                await self._tasks.newest(asked.context_id), key=_page_position, reverse=True
            )
            if asked.status in (TaskState.UNSPECIFIED, snapshot.state)
            and snapshot.turn.updated_at >= since
        ]
        rest = [
            snapshot
            for snapshot in found
            if not asked.page_token or _page_position(snapshot) < asked.page_token
        ]
        page: list[Json] = []
        size = 0
        for snapshot in rest[: asked.page_size]:
            whole = (
                await self._tasks.snapshot(snapshot.turn) if asked.include_artifacts else snapshot
            )
            page.append(
                await self._tasks.document(whole, asked.history_length, asked.include_artifacts)
            )
            if (size := size + len(json_codec.encode(page[-1]))) > MAX_PAGE_BYTES:
                break
        return {
            "tasks": page,
            "nextPageToken": _page_position(rest[len(page) - 1]) if len(page) < len(rest) else "",
            "pageSize": asked.page_size,
            "totalSize": len(found),
        }
