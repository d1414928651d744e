"""What a provider stores about one task that it sells."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from tallynode.config.model import WorkerSettings
from tallynode.journal.values import History, Money, Owner
from tallynode.wire.a2a.documents import Brief, Offer, State
from tallynode.wire.payments import funding
from tallynode.wire.trust import Trust

Key = tuple[Owner, str]


class Phase(StrEnum):
    RESERVED = "reserved"
    SETTLING = "settling"
    PAID = "paid"
    STRANDED = "stranded"  # Paid, and not launched when the daemon restarted. It can still run.
    RUNNING = "running"
    INTERRUPTED = "interrupted"  # Launched, and nobody saw it end.
    REVOKED = "revoked"  # Never launched, and never will be.
    FINISHED = "finished"
    RETIRED = "retired"  # The result is gone. The row stays, so that the id is spent for ever.


class ExecutorSpec(Struct, frozen=True, kw_only=True):
    """How a service runs. Stored, so that a revision can drain after it leaves the config."""

    executor: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: str
    preflight: tuple[str, ...] | None
    timeout_secs: int
    max_output_bytes: int
    max_reservations_per_peer: int
    refund_on_failure: bool
    interrupted_as_failed: bool
    max_memory_bytes: int | None = None
    max_attachment_bytes: int = 0
    max_long_prompt_bytes: int = 0
    worker: WorkerSettings | None = None


class ExternalRun(Struct, frozen=True, kw_only=True):
    """How to find the work of a running task again, when it outlives the daemon."""

    executor_spec: ExecutorSpec = field(name="recipe")  # As it was at the claim.
    started_at: int
    handle: str | None = None
    resumed: bool = False  # The daemon that claimed it is gone, so it is never started.
    cancelled: bool = False


class Terms(Struct, frozen=True, kw_only=True):
    offer: Offer
    price: Money | None
    executor_spec: ExecutorSpec = field(name="recipe")
    other_prices: tuple[Money, ...] = ()  # An admission takes on the price that is paid.

    @property
    def prices(self) -> tuple[Money, ...]:
        return (self.price, *self.other_prices) if self.price else ()


class Payment(Struct, frozen=True, kw_only=True):
    state: Literal["settling", "settled", "refund_owed", "refunded"]
    quote_id: str
    payer: bytes
    capability: str
    price: Money
    paid_at: int
    requirements: bytes = b""
    payload: bytes = b""  # A bearer secret on a real network: never logged or shown.
    replay_key: str | None = None
    transaction: str | None = None
    billing_event: str | None = None
    refund_note: str | None = None
    note_delivered: bool = False
    # For real money only.
    sent: bool = False  # The facilitator may have been asked to settle it.
    overdue_at: int = field(default=0, name="patient_until")
    doubt: str | None = None  # What last kept its transfer from a verdict.
    refund_asked: bool = False  # By the operator, so it needs no budget.
    refund_from: str | None = None  # The one wallet that may send the refund.

    @property
    def has_settled(self) -> bool:
        """Whether it has arrived, even if it has since been returned."""
        return self.state != "settling"

    def __repr__(self) -> str:
        return f"<{self.state} payment of {self.price} for quote {self.quote_id}>"


class Origin(Struct, frozen=True):
    """The session on which a task was made."""

    trust: Trust
    source: str


class Admission(Struct, frozen=True, kw_only=True):
    owner: Owner
    task_id: str
    service: str
    revision: str
    admission_id: str
    commitment: str
    phase: Phase
    price: Money | None
    brief: Brief | None  # Until it is retired.
    terms: Terms | None  # Until it has finished.
    retention_secs: int
    updated_at: int
    expires_at: int = 0  # Until then, a reservation holds its slot.
    kept_until: int = 0  # After that, one that has not launched is dropped or refunded.
    entity: bytes | None = None  # The owner's key, if its node announced one.
    origin: Origin | None = None
    payment: Payment | None = None
    launched: bool = False
    external_run: ExternalRun | None = field(default=None, name="outside")
    outcome: State | None = None
    log: str = ""
    restored: bool = False  # From a backup, so anything may have happened to it since.
    imported: str | None = None  # A digest of the records in Net's stores that it was made from.
    launched_by_net: bool = False  # So it never ran here, and its price was not ours to demand.
    history: History = ()
    # These follow from the fields above. The lifecycle sets them, and the journal indexes them.
    holds_until: int | None = None
    due_at: int | None = None
    queue_from: int | None = None

    @property
    def key(self) -> Key:
        return self.owner, self.task_id

    @property
    def is_funding(self) -> bool:
        """Its payment is for a balance at this node's market, and so is not this node's own."""
        return self.service == funding.SERVICE_ID

    @property
    def is_credited(self) -> bool:
        return self.is_funding and self.launched
