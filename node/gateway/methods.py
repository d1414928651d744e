"""A2A's methods. Each gives one result, or a stream of them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from tallynode.node.gateway import outcomes, protocol
from tallynode.node.gateway.protocol import Code, Json, ListTasks, OneTask, RpcError, Send, State
from tallynode.node.gateway.skills import Skill
from tallynode.node.gateway.tasks import Snapshot, Tasks
from tallynode.wire import json_codec

Events = AsyncGenerator[Json | None, None]  # None says only that the task is still watched.

STREAMING = ("SendStreamingMessage", "SubscribeToTask")
MAX_PAGE_BYTES = 16 << 20

_NO_PUSH = "this agent sends no push notifications; use SubscribeToTask"
_PUSH = (
    *(f"{verb}TaskPushNotificationConfig" for verb in ("Create", "Get", "Delete")),
    "ListTaskPushNotificationConfigs",
)


def may_wait(method: str, params: Any) -> bool:
    if method == "SendMessage":
        return not protocol.read(params, Send).configuration.return_immediately
    return method in STREAMING


def _place(it: Snapshot) -> str:
    return f"{it.turn['updated_at']:020}.{it.id}"


class Methods:
    """For one URL, with the skills that it offers."""

    def __init__(self, tasks: Tasks, skills: Mapping[str, Skill], named: str | None) -> None:
        self._tasks = tasks
        self._skills = skills
        self._named = named  # The skill that the URL names.

    async def call(self, method: str, params: Any) -> Json:
        match method:
            case "SendMessage":
                return await self._send(protocol.read(params, Send))
            case "GetTask":
                one = protocol.read(params, OneTask)
                return await self._tasks.document(
                    await self._tasks.look(one.id), one.history_length
                )
            case "CancelTask":
                one = protocol.read(params, OneTask)
                return await self._tasks.document(await self._tasks.cancel(one.id), 0)
            case "ListTasks":
                return await self._list(protocol.read(params, ListTasks))
            case "GetExtendedAgentCard":
                raise RpcError(Code.UNSUPPORTED_OPERATION, "this agent has no extended card")
        if method in _PUSH:
            raise RpcError(Code.PUSH_NOTIFICATION_NOT_SUPPORTED, _NO_PUSH)
        raise RpcError(Code.METHOD_NOT_FOUND, f"A2A 1.0 has no method {method[:64]!r}")

    async def stream(self, method: str, params: Any) -> Events:
        """Whatever is refused is refused before the first event."""
        if sent := method == "SendStreamingMessage":
            request = protocol.read(params, Send)
            seen, history_length = await self._take(request), request.configuration.history_length
        else:
            seen, history_length = await self._tasks.look(protocol.read(params, OneTask).id), None
            if seen.state in protocol.TERMINAL:
                raise RpcError(Code.UNSUPPORTED_OPERATION, f"the task is {seen.state}; use GetTask")
        yield {"task": await self._tasks.document(seen, history_length)}
        last = (*protocol.TERMINAL, State.INPUT_REQUIRED) if sent else protocol.TERMINAL
        async with aclosing(self._tasks.changes(seen)) as changes:
            while seen.state not in last:
                new = await anext(changes)
                if new is None or (new.turn["key"], new.outcome) == (
                    seen.turn["key"],
                    seen.outcome,
                ):
                    yield None
                    continue
                seen, names = new, {"taskId": new.id, "contextId": new.turn["context"]}
                for artifact in outcomes.artifacts(new.turn, new.outcome):
                    yield {"artifactUpdate": names | {"artifact": artifact, "lastChunk": True}}
                status, metadata = (
                    outcomes.status(new.turn, new.outcome),
                    outcomes.metadata(new.turn),
                )
                yield {"statusUpdate": names | {"status": status, "metadata": metadata}}

    async def _take(self, request: Send) -> Snapshot:
        message = request.message
        if request.configuration.task_push_notification_config is not None:
            raise RpcError(Code.PUSH_NOTIFICATION_NOT_SUPPORTED, _NO_PUSH)
        if message.role != "ROLE_USER":
            raise RpcError(Code.INVALID_PARAMS, "a client's message has the role ROLE_USER")
        named = ((request.metadata or {}) | (message.metadata or {})).get("skill", self._named)
        if named is None:
            only = next(iter(self._skills.values())) if len(self._skills) == 1 else None
            return await self._tasks.send(message, only, None)
        if not isinstance(named, str) or named not in self._skills:
            why = f"`metadata.skill` must be one of {', '.join(self._skills)}"
            raise RpcError(Code.INVALID_PARAMS, why)
        return await self._tasks.send(message, self._skills[named], named)

    async def _send(self, request: Send) -> Json:
        it = await self._take(request)
        if not request.configuration.return_immediately:
            async with aclosing(self._tasks.changes(it)) as changes:
                while it.state in protocol.ACTIVE:
                    news = await anext(changes)
                    it = news or it
            said = outcomes.reply(it.turn, it.outcome)
            if said and it.outcome.is_message and it.turn["number"] == 0:
                return {"message": replace(said, metadata=outcomes.metadata(it.turn))}
        return {"task": await self._tasks.document(it, request.configuration.history_length)}

    async def _list(self, asked: ListTasks) -> Json:
        since = asked.status_timestamp_after.timestamp() if asked.status_timestamp_after else 0
        found = [
            it
            for it in sorted(await self._tasks.newest(asked.context_id), key=_place, reverse=True)
            if asked.status in (State.UNSPECIFIED, it.state) and it.turn["updated_at"] >= since
        ]
        rest = [it for it in found if not asked.page_token or _place(it) < asked.page_token]
        page: list[Json] = []
        size = 0
        for it in rest[: asked.page_size]:
            whole = await self._tasks.snapshot(it.turn) if asked.include_artifacts else it
            page.append(
                await self._tasks.document(whole, asked.history_length, asked.include_artifacts)
            )
            if (size := size + len(json_codec.encode(page[-1]))) > MAX_PAGE_BYTES:
                break
        return {
            "tasks": page,
            "nextPageToken": _place(rest[len(page) - 1]) if len(page) < len(rest) else "",
            "pageSize": asked.page_size,
            "totalSize": len(found),
        }
