"""The tools that buy. The daemon's spend policy decides; nothing here can change or skip it."""

import json
import logging
import os
from base64 import b64decode, b64encode
from contextlib import aclosing, suppress
from decimal import Decimal
from typing import Annotated

import trio
from attrs import Factory, define
from msgspec import Meta

from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.client.purchases import Stage
from tallynode.node.mcp.tool import (
    JsonObject,
    McpClient,
    Name,
    Peer,
    Tool,
    ToolArguments,
    ToolError,
)
from tallynode.node.support.aio import backoff
from tallynode.wire.admin import artifacts, follow, orders
from tallynode.wire.admin.orders import MaxPrice, OrderKey, OrderView
from tallynode.wire.artifacts import MAX_INPUTS

log = logging.getLogger(__name__)

_UPLOAD = (artifacts.BEGIN, artifacts.PIECE, artifacts.SEAL)
ENDPOINTS = (*purchases.ENDPOINTS, *_UPLOAD, orders.SHOW, orders.REPLY, orders.CLAIM, follow.ORDER)

WAIT_SECS = 25  # This is well within the 60 s after which many clients abandon a call.
MAX_WAIT_SECS = 600
PROGRESS_SECS = 5.0
PAGE_CHARS = 50_000
MAX_BEGINNING = 64
TASK_ID_BYTES = 16
TASK_ID_PREFIX = "mcp-"  # This is stored in task ids, so it must never change.

Wait = Annotated[
    int,
    Meta(
        ge=0,
        le=MAX_WAIT_SECS,
        description="Return after this long, even if the task has not ended.",
    ),
]

_CAP = 'Pay at most this: atomic units, or a token\'s own, such as "0.25 USDC".'
_PROMPT = "Text. For a typed service, a JSON object that fits the `input_schema` from `price`."
_FILES = "Files to attach, as text by name. A file field of a typed service takes the name."
_SHOWN = (
    "task_id",
    "peer",
    "peer_name",
    "service",
    "amount",
    "asset",
    "network",
    "price",
    "charged",
    "error",
)
_NEXT = {
    Stage.BUYING: (
        "The task is in progress. Call `status` with this peer and task_id; do not buy it again."
    ),
    Stage.AWAITING_APPROVAL: (
        f"{purchases.APPROVAL_NOTICE} No tool can approve it; call `status` later."
    ),
    Stage.REFUSED: "Nothing was paid.",
    Stage.IN_DOUBT: purchases.DOUBT_NOTICE,
}
_NEXT[Stage.RUNNING] = _NEXT[Stage.BUYING]
_REPLY_NEXT = "The task waits for an answer to its question. Call `reply`, which costs nothing."
_UNSUCCESSFUL = (Stage.FAILED, Stage.CANCELLED, Stage.REFUSED, Stage.IN_DOUBT)


class BuyArguments(ToolArguments, frozen=True):
    """The task to buy."""

    peer: Annotated[Name, Meta(description='A name or node id, or "any" for the best offer.')]
    service: Name
    prompt: Annotated[str, Meta(description=_PROMPT)]
    files: Annotated[dict[str, str], Meta(description=_FILES)] | None = None
    files_base64: Annotated[dict[str, str], Meta(description="The same, in base64.")] | None = None
    task_id: (
        Annotated[Name, Meta(description="Your own unique name for it, which makes a retry safe.")]
        | None
    ) = None
    max_price: Annotated[MaxPrice, Meta(description=_CAP)] | None = None
    wait_secs: Wait = WAIT_SECS


class CancelArguments(ToolArguments, frozen=True):
    """The purchase to stop."""

    peer: Peer
    task_id: Name


class StatusArguments(CancelArguments, frozen=True):
    """The purchase to report on."""

    wait_secs: Wait = 0
    offset: Annotated[int, Meta(ge=0, description="The `next_offset` of a long result.")] = 0


class ReplyArguments(CancelArguments, frozen=True):
    """The purchase whose task has asked a question, and the answer."""

    text: str
    question_number: (
        Annotated[int, Meta(ge=1, le=2**31, description="This makes a retry safe.")] | None
    ) = None
    wait_secs: Wait = WAIT_SECS


@define
class _Attempt:
    """One request to buy, which outlives the call that made it."""

    done: trio.Event = Factory(trio.Event)
    answer: OrderView | Failure | None = None


def _prefixed(task_id: str) -> str:
    """Prefix a task id, so that a model cannot reach the operator's or the gateway's orders."""
    return TASK_ID_PREFIX + task_id.removeprefix(TASK_ID_PREFIX)


def _files_of(arguments: BuyArguments) -> list[tuple[bytes, str]]:
    """Return each file's contents and name. They are sorted, so that a retry is the same work."""
    files = {name: text.encode() for name, text in (arguments.files or {}).items()}
    for name, text in (arguments.files_base64 or {}).items():
        if name in files:
            raise Failure("bad_request", f"the file {name!r} is given twice")
        try:
            files[name] = b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise Failure("bad_request", f"the file {name!r} is not valid base64") from None
    if len(files) > MAX_INPUTS:
        raise Failure("bad_request", f"a task takes at most {MAX_INPUTS} files")
    return [(files[name], name) for name in sorted(files)]


def _note_of(line: follow.OrderLine) -> JsonObject | None:
    if isinstance(line, follow.OutputEvent):
        return {"output_base64": line.base64} if line.base64 else {"output": line.text}
    if isinstance(line, follow.ProgressEvent):
        return {"progress": line.fraction, "text": line.text}
    return None


def _lower_cap(operator_cap: str | None, model_cap: str | None) -> str | None:
    """Return the lower of two price limits, which must be written in the same units."""
    if operator_cap is None or model_cap is None:
        return operator_cap or model_cap
    if operator_cap.lower().split()[1:] != model_cap.lower().split()[1:]:
        why = f"write max_price in the units of the operator's cap, {operator_cap}"
        raise Failure("bad_request", f"{why}; nothing was bought")
    return min(operator_cap, model_cap, key=lambda cap: Decimal(cap.split()[0]))


class BuyingTools:
    """The tools `buy`, `status`, `reply` and `cancel`. `max_price` is the operator's cap."""

    def __init__(self, nursery: trio.Nursery, admin: AsyncClient, max_price: str | None) -> None:
        self._nursery = nursery
        self._admin = admin
        self._max_price = max_price
        self._beginning = 0
        self._attempts: dict[tuple[str, str], _Attempt] = {}  # Recent attempts, oldest first.

    def tools(self) -> list[Tool]:
        return [
            Tool(
                "buy",
                "Pay a peer to do a task, within the operator's limits, and return its result. "
                "The same peer and task_id never buy twice; a new task_id buys again. "
                "If the task outlasts wait_secs it continues, and `status` gets its result.",
                BuyArguments,
                self.buy,
                writes=True,
            ),
            Tool(
                "status",
                "A purchase's state and result. Pays nothing.",
                StatusArguments,
                self.status,
            ),
            Tool(
                "reply",
                "Answer the question of a purchase whose state is input_required. Pays nothing.",
                ReplyArguments,
                self.reply,
                writes=True,
            ),
            Tool(
                "cancel",
                "Stop a purchase. What was already paid is not refunded automatically.",
                CancelArguments,
                self.cancel,
                writes=True,
            ),
        ]

    async def buy(self, arguments: BuyArguments, client: McpClient) -> JsonObject:
        if self._beginning >= MAX_BEGINNING:
            raise Failure("busy", f"{MAX_BEGINNING} purchases wait to begin; nothing was bought")
        cap = _lower_cap(self._max_price, arguments.max_price)
        key = arguments.peer, _prefixed(arguments.task_id or os.urandom(TASK_ID_BYTES).hex())
        self._attempts.pop(key, None)
        self._attempts[key] = attempt = _Attempt()
        if len(self._attempts) > 16 * MAX_BEGINNING:
            del self._attempts[next(iter(self._attempts))]
        self._beginning += 1
        self._nursery.start_soon(self._attempt, attempt, arguments, key[1], cap, client)
        stage, order = await self._watch(
            key, attempt, arguments.wait_secs, client, is_buy_call=True
        )
        answer = await self._answer(key, stage, order, 0)
        if stage in _UNSUCCESSFUL:
            raise ToolError(answer)
        return answer

    async def _attempt(
        self,
        attempt: _Attempt,
        arguments: BuyArguments,
        task_id: str,
        cap: str | None,
        client: McpClient,
    ) -> None:
        request = orders.BuyRequest(
            arguments.peer, arguments.service, arguments.prompt, task_id, wait=False, max_price=cap
        )
        try:
            files = _files_of(arguments)
            await self._require_own(task_id, client, take=True)
            request.attachments = await self._admin.upload_files(files)
            attempt.answer = await self._admin.call(orders.BUY, request)
        except Failure as failure:
            attempt.answer = failure
        except Exception:  # A bug in one purchase must not end the others.
            log.exception("task %r: its purchase failed", task_id)
            attempt.answer = Failure("internal_error", "the server has a fault; see its log")
        finally:
            self._beginning -= 1
            attempt.done.set()

    async def _require_own(self, task_id: str, client: McpClient, *, take: bool = False) -> None:
        """Refuse a task id with which another MCP client of this node has bought."""
        claim = orders.TaskClaim(task_id, client.name, take)
        if not (await self._admin.call(orders.CLAIM, claim)).is_open:
            why = f"another client of this node uses the task id {task_id!r}; choose another id"
            raise Failure("task_id_conflict" if take else "no_such_order", why)

    async def status(self, arguments: StatusArguments, client: McpClient) -> JsonObject:
        key = arguments.peer, _prefixed(arguments.task_id)
        found = await self._watch(key, self._attempts.get(key), arguments.wait_secs, client)
        return await self._answer(key, *found, arguments.offset)

    async def reply(self, arguments: ReplyArguments, client: McpClient) -> JsonObject:
        key = arguments.peer, _prefixed(arguments.task_id)
        await self._require_own(key[1], client)
        reply = orders.OrderReply(*key, arguments.text, arguments.question_number)
        await self._admin.call(orders.REPLY, reply)
        found = await self._watch(key, None, arguments.wait_secs, client)
        return await self._answer(key, *found, 0)

    async def cancel(self, arguments: CancelArguments, client: McpClient) -> JsonObject:
        key = arguments.peer, _prefixed(arguments.task_id)
        await self._require_own(key[1], client)
        _stage, known = await self._current(key, self._attempts.get(key), is_buy_call=False)
        if known is None:
            raise Failure("not_yet", "the provider has not answered yet; cancel it again shortly")
        order = await self._admin.call(orders.CANCEL, OrderKey(*key))
        stage = purchases.stage_of(order)
        answer = await self._answer(key, stage, order, 0)
        if not order.ok and stage is not Stage.CANCELLED:
            raise ToolError(answer)
        return answer

    async def _current(
        self, key: tuple[str, str], attempt: _Attempt | None, is_buy_call: bool
    ) -> tuple[Stage, OrderView | None]:
        """Return a purchase's stage and its order. The order is None while an attempt is pending.

        The `buy` tool ignores any stored order until the daemon has answered its attempt, because
        that order may be for different work under the same task id.
        """
        pending = Stage.BUYING, None
        answer = attempt.answer if attempt else None
        if is_buy_call and answer is None:
            return pending
        if is_buy_call and isinstance(answer, Failure):
            raise answer
        try:
            order = await self._admin.call(orders.SHOW, OrderKey(*key))
        except Failure as failure:
            if attempt is None or failure.code != "no_such_order":
                raise
            if isinstance(answer, Failure):
                raise answer from None
            return pending if answer is None else (Stage.REFUSED, answer)
        stage = purchases.stage_of(order)
        if stage is Stage.REFUSED and attempt is not None and answer is None:
            return pending  # The attempt may still succeed, possibly with another provider.
        return stage, order

    async def _watch(
        self,
        key: tuple[str, str],
        attempt: _Attempt | None,
        seconds: float,
        client: McpClient,
        is_buy_call: bool = False,
    ) -> tuple[Stage, OrderView | None]:
        deadline, reported, reported_at = trio.current_time() + seconds, None, 0.0
        pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
        # `buy` returns when an order needs approval, but `status` can wait for that approval.
        active = (Stage.BUYING, Stage.RUNNING, *(() if is_buy_call else [Stage.AWAITING_APPROVAL]))
        while True:
            try:
                if not is_buy_call:  # The attempt of a `buy` makes this check itself.
                    await self._require_own(key[1], client)
                stage, order = await self._current(key, attempt, is_buy_call)
            except Failure as failure:
                answer = {"task_id": key[1], "peer": key[0], "code": failure.code}
                answer |= {
                    "state": "refused" if is_buy_call else "unknown",
                    "error": failure.detail,
                }
                if purchases.is_retryable(failure):
                    advice = (
                        "The task may have been bought. Repeat `buy` only with this same task_id."
                    )
                    answer |= {"state": "unknown", "next": advice}
                raise ToolError(answer) from None
            has_question = order is not None and order.question is not None
            if stage not in active or has_question or (now := trio.current_time()) >= deadline:
                return stage, order
            if stage is not reported or now - reported_at >= PROGRESS_SECS:
                reported, reported_at = stage, now
                await client.report(f"task {key[1]}: {stage}")
            # Output that is fetched counts as read, so none is fetched for a client that sees none.
            if client.wants_progress and order is not None and stage is not Stage.AWAITING_APPROVAL:
                with trio.move_on_at(deadline):
                    await self._report_updates(order, client)
            await trio.sleep(next(pauses))

    async def _report_updates(self, order: OrderView, client: McpClient) -> None:
        """Send the task's progress and output as notifications, until the task asks or ends.

        Each message is JSON, so that the peer's text can only be a string in a named field.
        """
        wanted = follow.FollowOrder(order.peer, order.task_id)

        async def show_life() -> None:
            while True:
                await trio.sleep(PROGRESS_SECS)
                await client.report(f"task {order.task_id}: in progress")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(show_life)
            with suppress(Failure):  # The next poll reports the failure.
                async with aclosing(self._admin.lines(follow.ORDER, wanted)) as lines:
                    async for line in lines:
                        if (note := _note_of(line)) is None:
                            break
                        await client.report(
                            json.dumps({"task_id": order.task_id, **note}, ensure_ascii=False)
                        )
            nursery.cancel_scope.cancel()

    async def _answer(
        self, key: tuple[str, str], stage: Stage, order: OrderView | None, offset: int
    ) -> JsonObject:
        answer: JsonObject = {"state": stage.value}
        if order is None:
            return answer | {"task_id": key[1], "peer": key[0], "next": _NEXT[stage]}
        answer |= {name: value for name in _SHOWN if (value := getattr(order, name)) is not None}
        if key[0] == orders.ANY_PEER and stage is Stage.BUYING:  # The provider may still change.
            answer["peer"] = orders.ANY_PEER
            answer.pop("peer_name", None)
        if order.refusal:
            answer["code"] = order.refusal.reason
        if order.phase == "refunded":
            answer["refunded"] = True
        if stage in _NEXT:
            answer["next"] = _NEXT[stage]
        if (question := order.question) is not None:
            answer |= {"state": order.state, "next": _REPLY_NEXT}
            answer |= {"question": question.text, "question_number": question.number}
        if order.place is not None:
            answer["place"] = order.place
        if stage is Stage.COMPLETED:
            try:
                answer |= await self._result(order, offset)
            except Failure as failure:
                why = f"the result is not available: {failure.detail}"
                raise ToolError(answer | {"code": failure.code, "error": why}) from None
        return answer

    async def _result(self, order: OrderView, offset: int) -> JsonObject:
        data = await purchases.result_of(self._admin, order)
        try:
            name, text = "result", data.decode()
        except UnicodeDecodeError:
            name, text = "result_base64", b64encode(data).decode()
        end = offset + PAGE_CHARS
        more = {"result_chars": len(text), "next_offset": end} if end < len(text) else {}
        return {name: text[offset:end], **more}
