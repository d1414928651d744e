"""The unresolved queues: money that moved, or may have moved, and needs the operator."""

from typing import Annotated

from msgspec import Meta, Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, Text
from tallynode.wire.admin.orders import RefusalView
from tallynode.wire.admin.prepaid import Side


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
    commands: list[str]


class BalanceEntry(PriceView, kw_only=True):
    """A prepaid balance that needs the operator. The price is the balance in this node's books.

    The statements are the signed figures of the two nodes, from their last comparison.
    """

    peer: str
    side: Side
    reason: str
    known: str
    age_secs: int
    commands: list[str]
    their_balance: str | None
    our_statement: str | None
    their_statement: str | None
    top_up_receipt: str | None


class UnresolvedFilter(AdminRequest):
    """Asks for one page of the entries that match. `after` is the `next` of the previous page.

    `peer` is the buyer of a task or the provider of an order. Any filter leaves out the payouts,
    and `service` leaves out the balances.
    """

    after: Annotated[str, Meta(pattern=r"^(tasks|orders):[0-9]{1,18}$")] = "tasks:0"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    service: Text | None = None
    peer: Text | None = None
    reason: Text | None = None


class UnresolvedQueues(Struct, omit_defaults=True):
    """One page of what needs the operator: the tasks come first, and then the orders.

    The last page has the `payouts` and the `balances`, unless there are none, and has no `next`.
    """

    tasks: list[TaskEntry]
    orders: list[OrderEntry]
    payouts: tuple[PayoutEntry, ...] = ()
    balances: tuple[BalanceEntry, ...] = ()
    next: str | None = None


UNRESOLVED = Endpoint(
    "GET", "/v1/unresolved", UnresolvedFilter, UnresolvedQueues, "The unresolved queues."
)
