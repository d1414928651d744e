"""What a requester stores about one task that it buys."""

from enum import StrEnum

from msgspec import Struct

from tallynode.journal.values import History, Money
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.a2a.schematic import Schematic

Key = tuple[int, str]  # The provider's node id, and the task id.


class Phase(StrEnum):
    PREPARED = "prepared"
    REFUSED = "refused"  # Before any money was exposed. It may be prepared again.
    AWAITING = "awaiting_approval"
    DENIED = "denied"  # By the operator, unpaid.
    PAYING = "paying"  # The payload may have left. Only these same bytes are ever sent.
    AMBIGUOUS = "funds_ambiguous"  # Refused after the payload left.
    PAID = "paid"
    UNEXECUTABLE = "unexecutable"  # Paid, and refused in a way that no retry cures.
    SUBMITTING = "submitting"  # To a provider with no journal, which must not be asked twice.
    SUBMITTED = "submitted"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    REFUNDED = "refunded"
    CLOSED = "closed"  # By the operator.


class Refusal(Struct, frozen=True):
    reason: str
    message: str
    retryable: bool
    schematic: Schematic | None = None


class Quoted(Struct, frozen=True, kw_only=True):
    """A checked quote, and the one payload that will ever be sent for it."""

    quote_id: str
    quote: bytes
    payload: bytes  # On a chain a bearer secret, and empty until it is signed.
    payee: bytes
    price: Money
    expires_at: int  # When we stop paying it: a little before the provider stops taking it.
    reserved_until: int
    shown: str | None = None  # The price in its token's units, for the history.
    decided_by: int | None = None  # When the chain should have said what became of the payload.

    @property
    def label(self) -> str:
        return self.shown or str(self.price)

    def __repr__(self) -> str:
        return f"<quote {self.quote_id} for {self.price}>"


class Approval(Struct, frozen=True):
    """The operator's leave to pay this much for the order, under whichever quote."""

    price: Money
    at: int
    note: str


class RefundClaim(Struct, frozen=True):
    """A provider's refund note that the chain has yet to bear out."""

    note: str
    transaction: str
    decided_by: int


class Order(Struct, frozen=True, kw_only=True):
    provider: int
    brief: Brief
    phase: Phase
    updated_at: int
    offer: Offer | None = None  # None for a provider that has no catalog.
    quoted: Quoted | None = None  # None for free work.
    driven: bool = False  # `buy` began it, so the daemon takes each next step by itself.
    max_price: str | None = None  # What `buy` allowed: "2500", in atomic units, or "0.25 USDC".
    approval: Approval | None = None
    spent_on: int | None = None  # The UTC day whose limit its price counts against.
    itemized: bool = False  # It counts against its provider's limit too, as of format 3.
    lacks_receipt: bool = False  # The chain showed it paid before its provider said so.
    live_until: int | None = None  # Resolved as not paid, though its payment is good until then.
    billing_event: str | None = None
    transaction: str | None = None
    accepted: bool = False
    state: State | None = None  # As the provider last reported it.
    refusal: Refusal | None = None  # Why it failed, or stands still.
    refund_claim: RefundClaim | None = None
    refund_note: str | None = None
    restored: bool = False  # From a backup, so anything may have happened to it since.
    imported: str | None = None  # A digest of the record in Net's store that it was made from.
    history: History = ()
    # These follow from the fields above. The lifecycle sets them, and the journal indexes them.
    unfinished: bool = True
    queue_from: int | None = None

    @property
    def key(self) -> Key:
        return self.provider, self.brief.task_id
