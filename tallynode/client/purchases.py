"""What all buying clients share: task ids, an order's stage, a service's offer, and a result."""

import os
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from tallynode.client.failure import Exit, Failure
from tallynode.wire.admin import offers, orders
from tallynode.wire.admin.artifacts import MAX_READ_BYTES
from tallynode.wire.admin.offers import OfferView, ProviderView
from tallynode.wire.admin.orders import OrderView

if TYPE_CHECKING:
    from tallynode.client.asynchronous import AsyncClient

ENDPOINTS = (orders.BUY, orders.CANCEL, orders.RESULT, offers.DESCRIBE, offers.FIND)

# A prompt of this size fits in one request, even if JSON has to escape every character.
INLINE_PROMPT_BYTES = 128 << 10
MAX_RESULT_BYTES = 8 << 20
PIECE_BYTES = MAX_READ_BYTES
FIRST_POLL_SECS = 0.01
LONGEST_POLL_SECS = 0.5

APPROVAL_NOTICE = "This purchase waits for the node's operator to approve it. Nothing is paid yet."
WAITING_NOTICE = "The provider is busy, and this is number {place} in its queue. Nothing is paid."
DOUBT_NOTICE = (
    "How this ended is not known, and it may have been paid for. "
    "Ask the node's operator before you buy it again."
)


class Stage(StrEnum):
    """How far an order has got, in fewer cases than its phase and its task's state have."""

    BUYING = "buying"
    AWAITING_APPROVAL = "awaiting_approval"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"  # Nothing was paid.
    IN_DOUBT = "in_doubt"


_OF_PHASE = {
    "awaiting_approval": Stage.AWAITING_APPROVAL,
    "denied": Stage.REFUSED,
    "submitted": Stage.RUNNING,
    "refunded": Stage.FAILED,
    "closed": Stage.FAILED,
    "funds_ambiguous": Stage.IN_DOUBT,
    "unexecutable": Stage.IN_DOUBT,
    "interrupted": Stage.IN_DOUBT,
}


def stage_of(order: OrderView) -> Stage:
    """Return a stored order's stage. After a retryable refusal, the daemon keeps buying."""
    if order.download in ("due", "gone"):  # A purchase is not complete without its result.
        return Stage.RUNNING if order.download == "due" else Stage.FAILED
    if order.awaits_report:
        return Stage.RUNNING
    if order.state in (Stage.COMPLETED, Stage.FAILED, Stage.CANCELLED):
        return Stage(order.state)
    if order.phase == "refused" and not (order.refusal and order.refusal.retryable):
        return Stage.REFUSED
    return _OF_PHASE.get(order.phase, Stage.BUYING)


def is_under_way(order: orders.BuyReply) -> bool:
    """Return whether the daemon is still carrying out an order that a waiting `buy` returned.

    The daemon returns such an order when its provider has been silent for a minute.
    """
    is_stuck = order.refusal is not None and not order.keeps_trying
    is_active = stage_of(order) in (Stage.BUYING, Stage.RUNNING) and order.state != "completed"
    return is_active and not is_stuck


def new_task_id() -> str:
    return os.urandom(16).hex()


def name_of(file: str | os.PathLike[str]) -> str:
    """Return the name under which a task sees an attached file."""
    return os.fsencode(os.path.basename(file)).decode(errors="replace")


def cause_of(order: OrderView) -> str | None:
    refusal = order.refusal.message if order.refusal else None
    return order.error or refusal or order.detail or None


def code_of(order: OrderView) -> str | None:
    """Return the error code that says why an order has stopped, if the order has a specific one."""
    if order.phase == "awaiting_approval":
        return "needs_approval"
    return order.refusal.reason if order.refusal else None


def state_after(failure: Failure) -> str:
    """Return the state of a purchase to which the daemon did not reply with an order.

    A script may take `refused` to mean that no money moved, so any doubt gives `unknown`.
    """
    in_doubt = ("bad_reply", "internal_error", "interrupted", "journal_unavailable")
    is_unknown = failure.exit_status is Exit.NO_DAEMON or failure.code in in_doubt
    return "unknown" if is_unknown else "refused"


def is_retryable(failure: Failure) -> bool:
    """Return whether the daemon was unable to answer, so that the request may be made again."""
    busy = failure.code in ("daemon_busy", "journal_unavailable", "internal_error")
    return busy or failure.exit_status is Exit.NO_DAEMON


async def offer_of(
    admin: "AsyncClient", peer: str, service: str
) -> OfferView | ProviderView | None:
    """Return the peer's offer, or the best offer on the mesh for `any`. Raises Failure."""
    found: list[OfferView] | list[ProviderView]
    if peer == orders.ANY_PEER:
        found = (await admin.call(offers.FIND, offers.FindRequest(service))).items
    else:
        found = (await admin.call(offers.DESCRIBE, offers.DescribeRequest(peer))).items
    for offer in found:
        if offer.service_id == service:
            return offer
    return None


async def input_schema_of(
    admin: "AsyncClient", offer: OfferView | ProviderView
) -> dict[str, Any] | None:
    """Return the JSON Schema of an offer's input, or None if none is known."""
    if isinstance(offer, ProviderView):  # A search does not ask for the details of an offer.
        with suppress(Failure):
            wanted = offers.DescribeRequest(offer.node_id, offer.service_id)
            return (await admin.call(offers.DESCRIBE, wanted)).items[0].input_schema
        return None
    return offer.input_schema


async def result_of(admin: "AsyncClient", order: OrderView) -> bytes:
    """Return a completed order's result, which the daemon downloads if needed. Raises Failure."""
    if not (ref := str(order.result_ref)).startswith("blob:"):
        return ref.encode()
    result = b""
    while len(result) <= MAX_RESULT_BYTES:
        wanted = orders.ResultRange(
            peer=order.peer, task_id=order.task_id, offset=len(result), length=PIECE_BYTES
        )
        piece = await admin.call(orders.RESULT, wanted)
        result += piece
        if len(piece) < PIECE_BYTES and len(result) <= MAX_RESULT_BYTES:
            return result
    why = f"the result is over {MAX_RESULT_BYTES >> 20} MiB; the node's operator can get all of it"
    raise Failure("too_large", why)
