"""The parts that the replies of several subjects share."""

from typing import Literal

from msgspec import Struct

# The code that refuses an approval which does not state a price that the other side has changed.
PRICE_CHANGED = "price_changed"


class PriceView(Struct, kw_only=True):
    """A price. Every field is null for free work.

    `amount` is in atomic units. `price` is for people, and is in the token's own units if this node
    knows the token.
    """

    amount: str | None
    asset: str | None
    network: str | None
    price: str | None


class TokenView(Struct):
    """What a client needs in order to show an amount of this asset in the token's own units."""

    network: str
    asset: str
    symbol: str
    decimals: int


class HistoryEntry(Struct):
    """One event in the history of a task or an order."""

    at: int
    event: str


class QuestionView(Struct):
    """A question that a task waits on. The task is cancelled if no reply comes by `expires_at`."""

    number: int
    text: str
    expires_at: int


class WorkView(PriceView, kw_only=True):
    """The fields that a sold task and an order have in common.

    `charged` is what was paid, less refunds, in atomic units. A refund counts once it is owed.
    """

    task_id: str
    service: str | None
    state: str
    result_ref: str | None
    error: str | None
    detail: str | None
    quote_id: str | None
    updated_at: int
    charged: str = "0"
    charged_text: str | None = None  # The same amount for people, written as `price` is.
    prepaid: bool = False  # A prepaid balance has paid, and gets any refund.
    # This is set if the record is no sale or purchase, and only fills or empties a prepaid balance.
    transfer: Literal["top_up", "withdrawal"] | None = None
