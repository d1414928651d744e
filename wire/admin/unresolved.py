"""The unresolved queues: money that moved, or may have moved, and needs the operator."""

from msgspec import Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import Endpoint, NoFields
from tallynode.wire.admin.orders import RefusalView


class UnresolvedEntry(PriceView, kw_only=True):
    """The fields that the entries of tasks and of orders have in common.

    `reason` is a code for scripts, `known` explains the situation to a person, and `commands` are
    the command lines that can resolve the entry.
    """

    task_id: str
    service: str | None
    reason: str
    known: str
    age_secs: int
    commands: list[str]
    quote_id: str | None
    billing_event: str | None


class TaskEntry(UnresolvedEntry, kw_only=True):
    """A sold task that needs the operator.

    If nobody has decided by the Unix time `refund_at`, the task is refunded, or closed if it is
    free. Null means that the entry has no such deadline.
    """

    owner: str
    refund_at: int | None = None


class OrderEntry(UnresolvedEntry, kw_only=True):
    """An order that needs the operator."""

    peer: str
    transaction: str | None
    refusal: RefusalView | None


class PayoutEntry(PriceView, kw_only=True):
    """A withdrawal from this node's market that was not sent in time."""

    id: str
    profile: str
    to: str
    known: str
    age_secs: int


class UnresolvedQueues(Struct, omit_defaults=True):
    """Everything that needs the operator. `payouts` is left out if it is empty."""

    tasks: list[TaskEntry]
    orders: list[OrderEntry]
    payouts: tuple[PayoutEntry, ...] = ()


UNRESOLVED = Endpoint("GET", "/v1/unresolved", NoFields, UnresolvedQueues, "The unresolved queues.")
