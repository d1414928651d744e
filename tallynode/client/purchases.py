"""What an order means to somebody who only wants the work done."""

from enum import StrEnum
from typing import Any

from tallynode.client.async_connection import AsyncAdminClient
from tallynode.client.failure import Exit, Failure

Record = dict[str, Any]

ROUTES = (
    "POST /v1/buy",
    "POST /v1/orders/cancel",
    "GET /v1/describe",
    "GET /v1/find",
    "GET /v1/orders/result",
)

MAX_RESULT_BYTES = 8 << 20
PIECE_BYTES = 4 << 20  # The most that the daemon gives at once.
FIRST_POLL_SECS = 0.01
LONGEST_POLL_SECS = 0.5

APPROVAL = "This purchase waits for the node's operator to approve it. Nothing is paid yet."
DOUBT = (
    "How this ended is not known, and it may have been paid for. "
    "Ask the node's operator before you buy it again."
)


class Stage(StrEnum):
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


def stage_of(order: Record) -> Stage:
    """Of an order that is stored: the daemon goes on with one whose refusal may pass."""
    if order["state"] in (Stage.COMPLETED, Stage.FAILED, Stage.CANCELLED):
        return Stage(order["state"])
    if order["phase"] == "refused" and not (order["refusal"] and order["refusal"]["retryable"]):
        return Stage.REFUSED
    return _OF_PHASE.get(order["phase"], Stage.BUYING)


def is_passing(failure: Failure) -> bool:
    """The daemon could not decide, so the same request may be made again."""
    busy = failure.code in ("daemon_busy", "journal_unavailable", "internal_error")
    return busy or failure.exit_status is Exit.NO_DAEMON


async def offer_of(admin: AsyncAdminClient, peer: str, service: str) -> Record | None:
    """That peer's, or the best on the mesh for `any`. Raises Failure."""
    if peer == "any":
        found = await admin.get("/v1/find", service=service)
    else:
        found = await admin.get("/v1/describe", peer=peer)
    return next((it for it in found["items"] if it["service_id"] == service), None)


async def result_of(admin: AsyncAdminClient, order: Record) -> bytes:
    """A completed order's output, which the daemon fetches if need be. Raises Failure."""
    if not (ref := str(order["result_ref"])).startswith("blob:"):
        return ref.encode()
    result, key = b"", {"peer": order["peer"], "task_id": order["task_id"], "length": PIECE_BYTES}
    while len(result) <= MAX_RESULT_BYTES:
        result += (piece := await admin.get_bytes("/v1/orders/result", **key, offset=len(result)))
        if len(piece) < PIECE_BYTES and len(result) <= MAX_RESULT_BYTES:
            return result
    why = f"it is over {MAX_RESULT_BYTES >> 20} MiB; the node's operator can get it whole"
    raise Failure("too_large", why)
