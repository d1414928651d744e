"""The tools that buy. The daemon's spend policy decides; nothing here can change or skip it."""

import logging
import os
from base64 import b64encode
from decimal import Decimal
from typing import Annotated

import trio
from attrs import Factory, define
from msgspec import Meta

from tallynode.client import purchases
from tallynode.client.async_connection import AsyncAdminClient
from tallynode.client.failure import Failure
from tallynode.client.purchases import Stage
from tallynode.node.cli.format import Record
from tallynode.node.mcp.tool import Arguments, Name, Peer, Progress, Tool, Unsuccessful
from tallynode.node.support.aio import backoff
from tallynode.wire.admin.orders import MaxPrice

log = logging.getLogger(__name__)

ROUTES = (*purchases.ROUTES, "GET /v1/orders/show")

WAIT_SECS = 25  # Well within the 60 s after which many clients give a call up.
MAX_WAIT_SECS = 600
PROGRESS_SECS = 5.0
PAGE_CHARS = 50_000
MAX_BEGINNING = 64
TASK_ID_BYTES = 16
TASK_ID_PREFIX = "mcp-"  # Of every order that a model can name. It must never change.

Wait = Annotated[
    int, Meta(ge=0, le=MAX_WAIT_SECS, description="Return after this long, even if it goes on.")
]

_CAP = 'Pay at most this: atomic units, or a token\'s own, such as "0.25 USDC".'
_SHOWN = ("task_id", "peer", "peer_name", "service", "amount", "asset", "network", "price", "error")
_NEXT = {
    Stage.BUYING: "It goes on. Call `status` with this peer and task_id; do not buy it again.",
    Stage.AWAITING_APPROVAL: f"{purchases.APPROVAL} No tool can approve it; call `status` later.",
    Stage.REFUSED: "Nothing was paid.",
    Stage.IN_DOUBT: purchases.DOUBT,
}
_NEXT[Stage.RUNNING] = _NEXT[Stage.BUYING]
_UNSUCCESSFUL = (Stage.FAILED, Stage.CANCELLED, Stage.REFUSED, Stage.IN_DOUBT)


class Buy(Arguments, frozen=True):
    peer: Annotated[Name, Meta(description='A name or node id, or "any" for the best offer.')]
    service: Name
    prompt: str
    task_id: (
        Annotated[Name, Meta(description="Your own unique name for it, which makes a retry safe.")]
        | None
    ) = None
    max_price: Annotated[MaxPrice, Meta(description=_CAP)] | None = None
    wait_secs: Wait = WAIT_SECS


class Cancel(Arguments, frozen=True):
    peer: Peer
    task_id: Name


class Status(Cancel, frozen=True):
    wait_secs: Wait = 0
    offset: Annotated[int, Meta(ge=0, description="The `next_offset` of a long result.")] = 0


@define
class _Attempt:
    """One request to buy, which outlives the call that made it."""

    done: trio.Event = Factory(trio.Event)
    answer: Record | Failure | None = None


def _own(task_id: str) -> str:
    """So a model reads, pays for and cancels no order of the operator's or the gateway's."""
    return TASK_ID_PREFIX + task_id.removeprefix(TASK_ID_PREFIX)


def _lower(operators: str | None, asked: str | None) -> str | None:
    """The daemon takes one cap, so two must be in units that compare."""
    if operators is None or asked is None:
        return operators or asked
    if operators.lower().split()[1:] != asked.lower().split()[1:]:
        why = f"write max_price in the units of the operator's cap, {operators}; nothing was bought"
        raise Failure("bad_request", why)
    return min(operators, asked, key=lambda cap: Decimal(cap.split()[0]))


class Buying:
    def __init__(
        self, nursery: trio.Nursery, admin: AsyncAdminClient, max_price: str | None
    ) -> None:
        self._nursery = nursery
        self._admin = admin
        self._max_price = max_price
        self._beginning = 0
        self._attempts: dict[tuple[str, str], _Attempt] = {}  # The newest, oldest first.

    def tools(self) -> list[Tool]:
        return [
            Tool(
                "buy",
                "Pay a peer to do a task, within the operator's limits, and return its result. "
                "The same peer and task_id never buy twice; another does. If the task outlasts "
                "wait_secs it goes on, and `status` gets its result.",
                Buy,
                self.buy,
                writes=True,
            ),
            Tool("status", "A purchase's state and result. Pays nothing.", Status, self.status),
            Tool(
                "cancel",
                "Stop a purchase. What was already paid does not come back by itself.",
                Cancel,
                self.cancel,
                writes=True,
            ),
        ]

    async def buy(self, asked: Buy, progress: Progress) -> Record:
        if self._beginning >= MAX_BEGINNING:
            raise Failure("busy", f"{MAX_BEGINNING} purchases wait to begin; nothing was bought")
        cap = _lower(self._max_price, asked.max_price)
        key = asked.peer, _own(asked.task_id or os.urandom(TASK_ID_BYTES).hex())
        self._attempts.pop(key, None)
        self._attempts[key] = attempt = _Attempt()
        if len(self._attempts) > 16 * MAX_BEGINNING:
            del self._attempts[next(iter(self._attempts))]
        self._beginning += 1
        self._nursery.start_soon(self._attempt, attempt, asked, key[1], cap)
        stage, order = await self._watch(key, attempt, asked.wait_secs, progress, own=True)
        answer = await self._answer(stage, order, 0)
        if stage in _UNSUCCESSFUL:
            raise Unsuccessful(answer)
        return answer

    async def _attempt(self, attempt: _Attempt, asked: Buy, task_id: str, cap: str | None) -> None:
        try:
            attempt.answer = await self._admin.post(
                "/v1/buy",
                peer=asked.peer,
                service=asked.service,
                prompt=asked.prompt,
                task_id=task_id,
                max_price=cap,
                wait=False,
            )
        except Failure as failure:
            attempt.answer = failure
        except Exception:  # The boundary: a fault in one purchase ends no other.
            log.exception("task %r: its purchase failed", task_id)
            attempt.answer = Failure("internal_error", "the server has a fault; see its log")
        finally:
            self._beginning -= 1
            attempt.done.set()

    async def status(self, asked: Status, progress: Progress) -> Record:
        key = asked.peer, _own(asked.task_id)
        found = await self._watch(key, self._attempts.get(key), asked.wait_secs, progress)
        return await self._answer(*found, asked.offset)

    async def cancel(self, asked: Cancel, _: Progress) -> Record:
        key = asked.peer, _own(asked.task_id)
        if (await self._look(key, self._attempts.get(key), own=False))[1].get("phase") is None:
            raise Failure("not_yet", "the provider has not answered yet; cancel it again shortly")
        order = await self._admin.post("/v1/orders/cancel", peer=key[0], task_id=key[1])
        answer = await self._answer(stage := purchases.stage_of(order), order, 0)
        if not order["ok"] and stage is not Stage.CANCELLED:
            raise Unsuccessful(answer)
        return answer

    async def _look(
        self, key: tuple[str, str], attempt: _Attempt | None, own: bool
    ) -> tuple[Stage, Record]:
        """For `buy`'s `own` attempt no order counts before its answer: it may be other work."""
        pending = Stage.BUYING, {"peer": key[0], "task_id": key[1]}
        answer = attempt.answer if attempt else None
        if own and answer is None:
            return pending
        if own and isinstance(answer, Failure):
            raise answer
        try:
            order = await self._admin.get("/v1/orders/show", peer=key[0], task_id=key[1])
        except Failure as failure:
            if attempt is None or failure.code != "no_such_order":
                raise
            if isinstance(answer, Failure):
                raise answer from None
            return pending if answer is None else (Stage.REFUSED, answer)
        stage = purchases.stage_of(order)
        if stage is Stage.REFUSED and attempt is not None and answer is None:
            return pending  # That attempt may yet succeed, also with another provider.
        return stage, order

    async def _watch(
        self,
        key: tuple[str, str],
        attempt: _Attempt | None,
        seconds: float,
        progress: Progress,
        own: bool = False,
    ) -> tuple[Stage, Record]:
        deadline, told, told_at = trio.current_time() + seconds, None, 0.0
        pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
        # One who asks with `status` may also wait for the operator.
        active = (Stage.BUYING, Stage.RUNNING, *(() if own else [Stage.AWAITING_APPROVAL]))
        while True:
            try:
                stage, order = await self._look(key, attempt, own)
            except Failure as failure:
                answer = {"task_id": key[1], "peer": key[0], "code": failure.code}
                answer |= {"state": "refused" if own else "unknown", "error": failure.detail}
                if purchases.is_passing(failure):
                    again = "It may have been bought. Repeat `buy` only with this same task_id."
                    answer |= {"state": "unknown", "next": again}
                raise Unsuccessful(answer) from None
            if stage not in active or (now := trio.current_time()) >= deadline:
                return stage, order
            if stage is not told or now - told_at >= PROGRESS_SECS:
                told, told_at = stage, now
                await progress(f"task {key[1]}: {stage}")
            await trio.sleep(next(pauses))

    async def _answer(self, stage: Stage, order: Record, offset: int) -> Record:
        answer: Record = {"state": stage.value}
        answer |= {name: order[name] for name in _SHOWN if order.get(name) is not None}
        if order.get("refusal"):
            answer["code"] = order["refusal"]["reason"]
        if order.get("phase") == "refunded":
            answer["refunded"] = True
        if stage in _NEXT:
            answer["next"] = _NEXT[stage]
        if stage is Stage.COMPLETED:
            answer |= await self._result(order, offset)
        return answer

    async def _result(self, order: Record, offset: int) -> Record:
        try:
            data = await purchases.result_of(self._admin, order)
        except Failure as failure:
            why = f"the result is not at hand: {failure.detail}"
            return {"result_ref": order["result_ref"], "error": why}
        try:
            name, text = "result", data.decode()
        except UnicodeDecodeError:
            name, text = "result_base64", b64encode(data).decode()
        end = offset + PAGE_CHARS
        more = {"result_chars": len(text), "next_offset": end} if end < len(text) else {}
        return {name: text[offset:end], **more}
