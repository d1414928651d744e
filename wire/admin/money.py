"""What this node has earned and spent, and what its wallet holds."""

from datetime import date

from msgspec import Struct

from tallynode.wire.admin.common import TokenView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields


class DayRange(AdminRequest):
    """A range of days in UTC, which includes both of its ends."""

    since: date | None = None
    until: date | None = None


class EarningView(Struct):
    """The payments and refunds of one service, in one asset, on one day."""

    day: date
    service: str
    network: str
    asset: str
    sales: int
    paid: str
    refunds: int
    refunded: str
    net: str


class EarningsReport(Struct, omit_defaults=True):
    """Earnings by day and service. `tokens` is left out if no real token is involved."""

    items: list[EarningView]
    tokens: tuple[TokenView, ...] = ()


class SpendView(Struct):
    """What was paid to one provider for one service, in one asset, on one day.

    A refund counts on the day of its purchase. `net` is what the orders were `charged`.
    """

    day: date
    peer: str
    peer_name: str | None
    service: str
    network: str
    asset: str
    purchases: int
    paid: str
    refunds: int
    refunded: str
    net: str


class SpendTotal(Struct):
    """The sums of the report in one asset. Amounts of different assets cannot be added."""

    network: str
    asset: str
    purchases: int
    paid: str
    refunds: int
    refunded: str
    net: str


class SpendReport(Struct, omit_defaults=True):
    """Spending by day, provider and service. `tokens` is left out if no real token is involved."""

    items: list[SpendView]
    totals: list[SpendTotal]
    tokens: tuple[TokenView, ...] = ()


class WalletBalance(Struct, kw_only=True):
    """How much of one asset the wallet holds.

    `balance` is in atomic units, and `shown` is in the token's own units. If they are null, `error`
    says why. `owed` is the part that the node holds for others. `shortfall` is the amount by which
    the balance falls below that, if it does, and `comparison` says the same in a sentence.
    """

    network: str
    asset: str
    symbol: str
    balance: str | None = None
    shown: str | None = None
    owed: str | None = None
    shortfall: str | None = None
    comparison: str | None = None
    error: str | None = None


class WalletView(Struct):
    """The wallet's address and balances. `signer` is `key` or `command`."""

    address: str
    signer: str
    assets: list[WalletBalance]


EARNINGS = Endpoint(
    "GET", "/v1/earnings", DayRange, EarningsReport, "Payments and refunds by day and service."
)
SPEND = Endpoint(
    "GET", "/v1/spend", DayRange, SpendReport, "Purchases and refunds by day, provider and service."
)
WALLET = Endpoint("GET", "/v1/wallet", NoFields, WalletView, "The wallet's address and balances.")
