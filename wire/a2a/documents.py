"""What the five services exchange. Fields stand in the order in which Net writes them."""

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
    """Absent optional fields are left out, never written as null."""


class Brief(Document, frozen=True):
    task_id: str
    prompt: str
    # Net always writes both lists. A factory keeps `omit_defaults` from dropping empty ones.
    context_refs: tuple[str, ...] = field(default_factory=lambda: ())
    tags: tuple[str, ...] = field(default_factory=lambda: ())
    service: str | None = None
    revision: str | None = None


class Ack(Document, frozen=True):
    task_id: str
    accepted: bool
    reason: str | None = None

    @classmethod
    def refused(cls, reason: str) -> Self:
        return cls("", False, reason)


class State(Document, frozen=True):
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
    brief: Brief
    state: State
    updated_at: U64


class Bounds(Document, frozen=True):
    max_prompt_bytes: U64
    max_context_refs: U64
    max_tags: U64
    max_tag_bytes: U64
    max_in_flight: U64


class Offer(Document, frozen=True, kw_only=True):
    service_id: str
    revision: str
    description: str | None = None
    pricing_terms: str | None = None  # Hashed as it came, so never parsed and written again.
    bounds: Bounds
    reservation_ttl_secs: U64
    reservation_retention_secs: U64
    retention_secs: U64


class PageRequest(Document, frozen=True):
    after: str | None = None


class Page(Document, frozen=True, kw_only=True):
    offers: tuple[Offer, ...]
    next: str | None = None
    services: U64


class _PrepareReply(Document, frozen=True, tag_field="reply", tag=str.lower):
    pass


class Reservation(_PrepareReply, frozen=True, kw_only=True):
    task_id: str
    admission_id: str
    commitment: str
    purchase_hash: str
    capability: str
    pricing_terms: str | None = None
    expires_at: U64


class Existing(_PrepareReply, frozen=True):
    task_id: str


class Reconciliation(_PrepareReply, frozen=True):
    task_id: str


class Retired(_PrepareReply, frozen=True):
    task_id: str


class Busy(_PrepareReply, frozen=True):
    pass


class Rejected(_PrepareReply, frozen=True):
    reason: str


PrepareReply = Reservation | Existing | Reconciliation | Retired | Busy | Rejected

# The same unions as values, to decode by: mypy takes no union where it expects a class.
ANY_PREPARE_REPLY: Any = PrepareReply
RECORD_OR_NULL: Any = Record | None


def tool_id(service_id: str) -> str:
    return f"{SUBMIT}/{service_id}"


def capability(provider: int, service_id: str) -> str:
    return f"{provider}/{tool_id(service_id)}"
