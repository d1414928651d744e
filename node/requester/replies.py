"""Reading a provider's replies. Pure; anything but the answer asked for raises a Setback."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from attrs import frozen

from tallynode.node.requester import refusals
from tallynode.node.requester.refusals import StepError, permanent_error
from tallynode.wire import json_codec
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import unwrap
from tallynode.wire.a2a.documents import Ack, Brief, Page, Record, Reservation, State
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import pay, quote
from tallynode.wire.payments.pay import Served
from tallynode.wire.rpc.frames import OK, Response

T = TypeVar("T")


@frozen
class Started:
    """How far a submit got. With no setback and not accepted, it has yet to be answered."""

    accepted: bool
    state: State | None = None
    setback: StepError | None = None


def body_of(response: Response) -> bytes:
    if response.status != OK:
        raise refusals.of_status(response)
    return response.body


@lru_cache(16)  # Every purchase reads the catalog, which seldom changes.
def page(body: bytes) -> Page:
    return read(json_codec.decode, body, Page)


def reservation(body: bytes) -> Reservation:
    reply: documents.PrepareReply = read(unwrap, body, documents.ANY_PREPARE_REPLY)
    if not isinstance(reply, Reservation):
        raise refusals.of_prepare(reply)
    return reply


def signed_quote(body: bytes) -> bytes:
    return read(json_codec.decode, body, quote.QuoteReply).quote_b64


def served(body: bytes) -> Served:
    verdict: pay.Verdict = read(json_codec.decode, body, pay.ANY_VERDICT)
    if not isinstance(verdict, Served):
        raise refusals.of_verdict(verdict)
    return verdict


def require_accepted(body: bytes, brief: Brief) -> None:
    ack = read(unwrap, body, Ack)
    if not ack.accepted:
        raise refusals.of_reason(ack.reason or "the provider gave no reason")
    if ack.task_id != brief.task_id:
        raise permanent_error("bad_reply", "the provider accepted a task with another id")


def record(body: bytes) -> Record | None:
    found: Record | None = read(unwrap, body, documents.RECORD_OR_NULL)
    return found


def started(responses: list[Response], brief: Brief) -> Started:
    if not responses:
        return Started(accepted=False)
    try:
        require_accepted(body_of(responses[0]), brief)
    except StepError as setback:
        return Started(accepted=False, setback=setback)
    with suppress(StepError):  # The next poll meets it again.
        if len(responses) == 3 and (it := record(body_of(responses[2]))):
            return Started(accepted=True, state=it.state if it.brief == brief else None)
    return Started(accepted=True)


def read(decode: Callable[[bytes, type[T]], T], body: bytes, kind: type[T]) -> T:
    try:
        return decode(body, kind)
    except Malformed as error:
        raise permanent_error(
            "bad_reply", f"the provider's reply cannot be read: {error}"
        ) from None
