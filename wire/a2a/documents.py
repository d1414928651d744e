"""The documents of the five `net.a2a.*` RPC services, with fields in the order that Net writes."""

from typing import Any, Literal, Self

from msgspec import Struct, field

from tallynode.wire.json_codec import U64

SUBMIT = "net.a2a.task"
STATUS = "net.a2a.status"
CANCEL = "net.a2a.cancel"
PREPARE = "net.a2a.prepare"
DESCRIBE = "net.a2a.describe"

PAID_NOT_STARTED = "paid_not_started"
OUTCOME_UNKNOWN = "outcome_unknown"
ADMISSION_REVOKED = "admission_revoked"

_PAYLOAD_OF = {"completed": "result_ref", "failed": "error", "interrupted": "detail"}


class Document(Struct, frozen=True, omit_defaults=True):
    """The base of Net's JSON documents. An absent field is left out, never written as null."""


class Brief(Document, frozen=True):
    """Net's word for a task's description: its id, its input, and the service that it is for."""

    task_id: str
    prompt: str
    # Net always writes both lists. A factory keeps `omit_defaults` from dropping empty ones.
    context_refs: tuple[str, ...] = field(default_factory=lambda: ())
    tags: tuple[str, ...] = field(default_factory=lambda: ())
    service: str | None = None
    revision: str | None = None


class Ack(Document, frozen=True):
    """The provider's reply to a submit."""

    task_id: str
    accepted: bool
    reason: str | None = None

    @classmethod
    def refused(cls, reason: str) -> Self:
        return cls("", False, reason)


class State(Document, frozen=True):
    """A task's state, with the result, error or detail that belongs to that state."""

    state: Literal[
        "requested", "accepted", "running", "completed", "failed", "cancelled", "interrupted"
    ]
    result_ref: str | None = None
    error: str | None = None
    detail: str | None = None

    def __post_init__(self) -> None:
        name = _PAYLOAD_OF.get(self.state)
        if name is not None and getattr(self, name) is None:
            raise ValueError(f"state `{self.state}` needs `{name}`")

    @property
    def ended(self) -> bool:
        return self.state == "cancelled" or self.state in _PAYLOAD_OF


class Record(Document, frozen=True):
    """The provider's reply to a status request."""

    brief: Brief
    state: State
    updated_at: U64


class Bounds(Document, frozen=True):
    """The limits that an offer puts on a brief, and on how many tasks are in flight."""

    max_prompt_bytes: U64
    max_context_refs: U64
    max_tags: U64
    max_tag_bytes: U64
    max_in_flight: U64


class Offer(Document, frozen=True, kw_only=True):
    """One service in a provider's catalog, with its price and limits."""

    service_id: str
    revision: str
    description: str | None = None
    pricing_terms: str | None = None  # This text is hashed as received, so never re-encode it.
    bounds: Bounds
    reservation_ttl_secs: U64
    reservation_retention_secs: U64
    retention_secs: U64


class PageRequest(Document, frozen=True):
    """Asks for the catalog's offers whose service ids come after `after`."""

    after: str | None = None


class Page(Document, frozen=True, kw_only=True):
    """Part of a catalog. `next` is the cursor for the next page, and `services` is the total."""

    offers: tuple[Offer, ...]
    next: str | None = None
    services: U64


class _PrepareReply(Document, frozen=True, tag_field="reply", tag=str.lower):
    pass


class Reservation(_PrepareReply, frozen=True, kw_only=True):
    """The provider holds a place for the task until `expires_at`."""

    task_id: str
    admission_id: str
    commitment: str
    purchase_hash: str
    capability: str
    pricing_terms: str | None = None
    expires_at: U64


class Existing(_PrepareReply, frozen=True):
    """The task has already been submitted."""

    task_id: str


class Reconciliation(_PrepareReply, frozen=True):
    """The task waits for the provider's operator to reconcile its payment."""

    task_id: str


class Retired(_PrepareReply, frozen=True):
    """The task has already run, and its result has been deleted."""

    task_id: str


class Busy(_PrepareReply, frozen=True):
    """The service is at capacity. The same prepare may succeed later."""


class Rejected(_PrepareReply, frozen=True):
    """The provider refuses the brief."""

    reason: str


PrepareReply = Reservation | Existing | Reconciliation | Retired | Busy | Rejected

# These are the unions to pass to a decoder. mypy accepts no union where it expects a class.
ANY_PREPARE_REPLY: Any = PrepareReply
RECORD_OR_NULL: Any = Record | None


def tool_id(service_id: str) -> str:
    return f"{SUBMIT}/{service_id}"


def capability(provider: int, service_id: str) -> str:
    return f"{provider}/{tool_id(service_id)}"
