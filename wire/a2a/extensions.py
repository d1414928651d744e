"""The services and headers that tallynodes add to Net's task protocol. Net peers never see them."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta

from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import Headers

# These two RPC services let a requester learn that a task has ended without polling for it.
# The provider serves AWAIT, and answers when the task ends or after a short wait.
AWAIT = "tally.task.await"
# The requester serves ENDED. A call tells the requester to ask for the task's status.
ENDED = "tally.task.ended"

# The provider serves STORED. A call lists tasks whose outcomes the requester has on its disk, so
# that the provider need not keep those outcomes beyond their retention.
STORED = "tally.task.stored"
MAX_STORED_TASKS = 256
_TASK_IDS: Any = Annotated[list[str], Meta(max_length=MAX_STORED_TASKS)]

# These two headers let a requester that knows an offer reserve and get a quote in one call.
# A prepare carries the offer's hash. Nothing is reserved unless that offer is still current.
OFFER_HEADER = "tally-offer"
# A quote request carries a task id. The request's `input_hash` is then the task's commitment,
# since the requester did not know the purchase hash yet. The quote still binds the purchase hash.
TASK_HEADER = "tally-task"

# A pay call carries this header if the task's submit follows in the same series. The provider may
# then claim the task in the commit that settles the payment.
START_HEADER = "tally-start"

# A status reply carries the amount of the task's refund, if one is owed or has been sent.
REFUND_HEADER = "tally-refund-due"


def write_task(task_id: str) -> bytes:
    """Encode the body of an AWAIT or ENDED call."""
    return dump(task_id)


def read_task(body: bytes) -> str:
    return load(body, str)


def write_tasks(task_ids: Sequence[str]) -> bytes:
    """Encode the body of a STORED call."""
    return dump(task_ids)


def read_tasks(body: bytes) -> list[str]:
    task_ids: list[str] = load(body, _TASK_IDS)
    return task_ids


def header_text(headers: Headers, name: str) -> str | None:
    """Return the value of the first header with this name, or None."""
    return next((value.decode(errors="replace") for key, value in headers if key == name), None)
