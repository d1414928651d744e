"""Reads and changes the market tasks of the gateway's profile. The market decides every action."""

import re
from collections.abc import AsyncGenerator
from typing import Annotated, Any

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.node.gateway.market_documents import Contents
from tallynode.node.gateway.protocol import Code, Json, Message, RpcError
from tallynode.node.gateway.skills import prompt_of
from tallynode.wire.admin import market
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.endpoint import ReplyT
from tallynode.wire.admin.market import MarketOperation, ParamsT
from tallynode.wire.admin.market_requests import MAX_FILES, MAX_INLINE_BYTES
from tallynode.wire.admin.market_views import Artifact, MarketTaskView, Thread
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments import units

_OPERATIONS: tuple[MarketOperation[Any, Any], ...] = (
    *(market.INFO, market.PROVIDER, market.HIRE, market.DO, market.RATE),
    *(market.SHOW, market.FETCH, market.TASKS),
)
ENDPOINTS = tuple(operation.endpoint for operation in _OPERATIONS)

MAX_PAGES = 40  # How much of a thread or a list is read. A peer's list may never end.
MAX_INLINE_BYTES_PER_TASK = 4 << 20  # Further files are given as URLs of the gateway.

_CODES = {
    "no_such_task": Code.TASK_NOT_FOUND,
    **dict.fromkeys(("not_allowed", "already_rated", "not_served"), Code.UNSUPPORTED_OPERATION),
    **dict.fromkeys(
        (
            *("bad_request", "too_long", "own_task", "no_such_profile", "no_such_artifact"),
            *("stale", "price_changed", "deadline_changed", "insufficient_balance"),
        ),
        Code.INVALID_PARAMS,
    ),
}


class _Instructions(Struct):
    """What a message's metadata asks of the market. Other members are ignored."""

    action: requests.Name = "message"
    provider: requests.Name | None = None
    # A client sends every number as a double, so a large price must be text.
    price: requests.Name | Annotated[int, Meta(ge=0, le=2**53)] | None = None
    work_secs: requests.WorkSecs | None = None
    rating: Annotated[int, Meta(ge=1, le=5)] | None = None
    version: requests.Number | None = None


def _instructions(metadata: Json) -> _Instructions:
    try:
        return msgspec.convert(metadata, _Instructions, strict=False)
    except msgspec.ValidationError as error:
        raise RpcError(Code.INVALID_PARAMS, f"in the metadata: {error}") from None


class MarketTasks:
    """The tasks of one profile at one market. `at` names the peer that hosts the market."""

    def __init__(
        self, admin: AsyncClient, profile: str, at: str | None, max_price: str | None, url: str
    ) -> None:
        self._admin = admin
        self._profile = profile
        self._at = at
        self._max_price = max_price
        self._url = url

    async def _call(
        self, operation: MarketOperation[ParamsT, ReplyT], params: ParamsT, key: str | None = None
    ) -> ReplyT:
        try:
            request = operation.request(params, self._at, key)
            return await self._admin.call(operation.endpoint, request)
        except Failure as failure:
            if failure.code in _CODES:
                raise RpcError(_CODES[failure.code], failure.detail) from None
            if failure.code == "key_reused":
                why = "this messageId was used for another message"
                raise RpcError(Code.INVALID_PARAMS, why) from None
            if failure.code in ("unreachable", "outcome_unknown", "busy", "rate_limited"):
                why = "the market is not available; send the same request again, which acts once"
                raise RpcError(Code.INTERNAL_ERROR, why, 503) from None
            raise

    async def read(self, task_id: str, after: int = 0, *, peek: bool = False) -> Thread:
        """Return a task with the entries of its thread that follow `after`."""
        if not re.fullmatch("market:[0-9a-f]{16}", task_id):
            raise RpcError(Code.TASK_NOT_FOUND, f"there is no task {task_id!r}")
        entries = []
        for _ in range(MAX_PAGES):
            params = requests.Show(actor=self._profile, task=task_id, after=after, peek=peek)
            task = await self._call(market.SHOW, params)
            entries += task.thread
            if task.next is None:
                break
            after += len(task.thread)
        task.thread = entries
        return task

    async def newest(self) -> list[MarketTaskView]:
        params = requests.ListTasks(actor=self._profile)
        found: dict[str, MarketTaskView] = {}
        for _ in range(MAX_PAGES):
            page = await self._call(market.TASKS, params)
            found |= {task.id: task for task in page.items}
            if page.next is None:
                break
            params = msgspec.structs.replace(params, after=page.next)
        return list(found.values())

    async def piece(self, task_id: str, entry: int, offset: int | None = None) -> Artifact:
        """Read one piece of a file. Without `offset`, the file must be no larger than a piece."""
        length = None if offset is None else MAX_INLINE_BYTES
        params = requests.Fetch(
            actor=self._profile, task=task_id, entry=entry, offset=offset, length=length
        )
        return await self._call(market.FETCH, params)

    async def pieces(self, task_id: str, entry: int, size: int) -> AsyncGenerator[bytes, None]:
        if size <= MAX_INLINE_BYTES:  # This way of asking works at a 0.1.0 market too.
            yield (await self.piece(task_id, entry)).data
            return
        for offset in range(0, size, MAX_INLINE_BYTES):
            yield (await self.piece(task_id, entry, offset)).data

    async def contents(self, task: Thread, inline_after: int | None = 0) -> Contents:
        """Give a URL for each file, or the bytes for small work after the entry `inline_after`."""
        found: dict[int, bytes | str] = {}
        room = MAX_INLINE_BYTES_PER_TASK
        for entry in reversed(task.thread):
            if (size := entry.artifact_bytes) is None:
                continue
            found[entry.number] = f"{self._url}/files/{task.id}/{entry.number}"
            is_wanted = inline_after is not None and entry.number > inline_after
            if is_wanted and entry.action == "artifact" and 0 <= size <= room:
                room -= size
                try:
                    pieces = [piece async for piece in self.pieces(task.id, entry.number, size)]
                except RpcError as error:
                    if error.code is not Code.INVALID_PARAMS:
                        raise
                else:  # A file that the market has removed keeps its URL, which says so.
                    found[entry.number] = b"".join(pieces)
        return found

    async def _atomic(self, written: str) -> str:
        if re.fullmatch("[0-9]{1,39}", written):
            return str(int(written))
        info = await self._call(market.INFO, requests.Request())
        try:
            if info.symbol is None or info.decimals is None:
                raise ValueError("must be a whole number of the market's units")
            return str(units.parse(written, info.symbol, info.decimals))
        except ValueError as error:
            raise RpcError(Code.INVALID_PARAMS, f"the price {written!r} {error}") from None

    async def _within_limit(self, price: str) -> str:
        if self._max_price is not None and int(price) > int(await self._atomic(self._max_price)):
            why = f"the price {price} is over the gateway's limit of {self._max_price}"
            raise RpcError(Code.INVALID_PARAMS, why)
        return price

    async def _text_and_files(self, message: Message) -> tuple[str, requests.Files | None]:
        files = [
            (part.raw, part.filename or "file") for part in message.parts if part.raw is not None
        ]
        if len(files) > MAX_FILES:
            raise RpcError(Code.INVALID_PARAMS, f"a message holds at most {MAX_FILES} files")
        others = [part for part in message.parts if part.raw is None]
        text = prompt_of(msgspec.structs.replace(message, parts=others), (), structured=False)
        stored = await self._admin.upload_files(files)
        return text, tuple(requests.File(file.ref, file.name) for file in stored) or None

    async def send(self, message: Message, metadata: Json) -> str:
        """Hire, or act on the message's task, and return the task's id. A repeat acts once."""
        asked, actor = _instructions(metadata), self._profile
        key = "a2a:" + blake3(dump([message.task_id, message.message_id])).hexdigest(16)
        price = None
        if asked.price is not None:
            price = await self._within_limit(await self._atomic(str(asked.price)))
        text, files = await self._text_and_files(message)
        if not message.task_id:
            if asked.provider is None:
                raise RpcError(Code.INVALID_PARAMS, "name the provider as `metadata.provider`")
            hire = requests.Hire(
                actor=actor,
                provider=asked.provider,
                text=text,
                price=price or await self._agents_price(asked.provider),
                work_secs=asked.work_secs,
                files=files,
            )
            return (await self._call(market.HIRE, hire, key)).id
        task = await self.read(message.task_id, requests.MAX_NUMBER)
        if asked.action == "rate":
            if asked.rating is None:
                raise RpcError(Code.INVALID_PARAMS, "give `metadata.rating`, from 1 to 5")
            rate = requests.Rate(actor=actor, task=task.id, rating=asked.rating, text=text)
            return (await self._call(market.RATE, rate, key)).id
        if asked.action.lower() == "approve" and price is None:
            # The market refuses an approval without a price if that price changes meanwhile.
            await self._within_limit(await self._atomic(task.price))
        action = requests.Do(
            actor=actor,
            task=task.id,
            action=asked.action,
            text=text,
            price=price,
            work_secs=asked.work_secs,
            version=asked.version,
            files=files,
        )
        return (await self._call(market.DO, action, key)).id

    async def _agents_price(self, provider: str) -> str:
        entry = await self._call(market.PROVIDER, requests.ShowProvider(name=provider))
        if entry.price is None:
            raise RpcError(Code.INVALID_PARAMS, "offer a price as `metadata.price`")
        return await self._within_limit(await self._atomic(entry.price))

    async def cancel(self, task_id: str) -> None:
        if (await self.read(task_id, requests.MAX_NUMBER)).state == "TASK_STATE_CANCELED":
            return
        try:
            params = requests.Do(actor=self._profile, task=task_id, action="cancel")
            await self._call(market.DO, params)
        except RpcError as error:
            if error.code is Code.UNSUPPORTED_OPERATION:
                raise RpcError(Code.TASK_NOT_CANCELABLE, str(error)) from None
            raise
