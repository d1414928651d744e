"""Prepaid balances: those that this node has at providers, and those that it holds for buyers."""

from typing import Literal

from msgspec import Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, PageRequest, Text

Side = Literal["buyer", "seller"]


class BalanceView(Struct, kw_only=True):
    """One prepaid balance, as this node has booked it. `side` is this node's own side.

    `balance` and `in_transit` are in atomic units, and `shown` is the balance for people.
    `in_transit` is the sum of the top-ups and withdrawals that are under way.
    """

    peer: str
    peer_name: str | None
    side: Side
    network: str
    asset: str
    balance: str
    shown: str
    in_transit: str
    used_at: int
    unresolved: bool


class BalancePage(Struct):
    """One page of the balances that are not empty. `next` is null on the last page."""

    items: list[BalanceView]
    next: str | None


class WithdrawRequest(AdminRequest):
    """Names the provider from which every balance is to be taken back."""

    peer: Text


class Withdrawal(PriceView, kw_only=True):
    """A withdrawal, which is the order `task_id`. Unless it has `arrived`, `error` says why not.

    If `keeps_trying` is set, the money is still on its way.
    """

    peer: str
    task_id: str
    arrived: bool
    keeps_trying: bool
    error: str | None


class Withdrawals(Struct):
    """One withdrawal for each asset in which there was a balance."""

    items: list[Withdrawal]


class BalanceResolution(AdminRequest):
    """What the operator has established about an unresolved balance.

    `balance` is in atomic units, or in a token's own. `side`, `network` and `asset` are needed only
    if several balances with the peer are unresolved.
    """

    peer: Text
    balance: Text
    side: Side | None = None
    network: Text | None = None
    asset: Text | None = None


LIST = Endpoint("GET", "/v1/prepaid", PageRequest, BalancePage, "The prepaid balances.")
WITHDRAW = Endpoint(
    "POST",
    "/v1/prepaid/withdraw",
    WithdrawRequest,
    Withdrawals,
    "Take back the prepaid balances at a provider.",
)
RESOLVE = Endpoint(
    "POST",
    "/v1/prepaid/resolve",
    BalanceResolution,
    BalanceView,
    "Record what an unresolved prepaid balance is.",
)
