"""The records in Net's stores, as far as an import needs them. Other keys are ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.journal.values import NEVER, SECOND, Owner
from tallynode.wire.a2a.documents import Brief, State
from tallynode.wire.json_codec import U64, Hex32

# Times that the journal can hold, with room to add a retention to them.
Seconds = Annotated[int, Meta(ge=0, le=NEVER // SECOND // 2)]
Nanoseconds = Annotated[int, Meta(ge=0, le=NEVER // 2)]


class NetOwner(Struct):
    kind: Literal["peer", "entity", "local"]
    node: U64 | None = None
    entity: Hex32 | None = None

    def __post_init__(self) -> None:
        if {"peer": self.node, "entity": self.entity, "local": ""}[self.kind] is None:
            raise ValueError(f"an owner of kind `{self.kind}` lacks its id")

    @property
    def ours(self) -> Owner:
        if self.kind == "peer":
            return Owner.peer(self.node or 0)
        return Owner(self.kind, bytes.fromhex(self.entity or ""))


class RowState(Struct):
    admission: Literal["reserved", "paid", "launched", "terminal", "reconcile"]
    expires_at: U64 = 0
    quote_id: str | None = None
    reason: str = ""
    state: State | None = None

    def __post_init__(self) -> None:
        if self.admission == "terminal" and self.state is None:
            raise ValueError("a terminal row lacks its `state`")


class Row(Struct):
    owner: NetOwner
    task_id: str
    service_id: str
    revision: str
    commitment: Hex32
    brief: Brief
    state: RowState
    updated_at: Seconds
    admission_id: str | None = None
    paid: bool = False  # Says that the service has a price, not that money came.
    retention_secs: U64 = 3600
    generation: U64 = 0


class Launch(Struct):
    owner: NetOwner
    task_id: str
    commitment: Hex32
    launched_at: Seconds
    admission_id: str | None = None
    quote_id: str | None = None


class Verification(Struct):
    signer: Hex32 | None = None


class QuoteRecord(Struct):
    payload_hash: str
    capability: str
    caller_hex: Hex32
    requirements_b64: bytes
    payload_b64: bytes
    in_flight: bool
    in_flight_since_ns: Nanoseconds | None = None
    frozen: str | None = None
    input_hash: str | None = None
    redeemed: bool = False
    redeemed_for: str | None = None
    chain: tuple[Verification, ...] = ()
    billing: dict[str, Any] | None = None


class Tombstone(Struct):
    capability: str
    caller_hex: Hex32
    input_hash: str | None = None
    redeemed_for: str | None = None


class AttemptKey(Struct):
    caller_hex: Hex32
    provider_node: U64
    task_id: str


class Generation(Struct, frozen=True):
    seq: U64 = 0
    incarnation: str = ""


class Reservation(Struct):
    admission_id: str
    expires_at: U64
    pricing_terms: str | None = None


class Prepared(Struct):
    brief: Brief
    reservation: Reservation


class SubmitRefusal(Struct):
    message: str
    reason: str | None = None


class AttemptState(Struct):
    state: Literal[
        "preparing",
        "quoted",
        "awaiting_approval",
        "paying",
        "unknown",
        "paid",
        "refused_unexposed",
        "refused_exposed",
        "paid_unexecutable",
        "submitted",
        "resolved",
    ]
    billing: Any = None  # Any JSON, if an operator supplied it.
    last_error: str = ""
    reason: str = ""
    refusal: SubmitRefusal | None = None
    outcome: str = ""


class Attempt(Struct):
    key: AttemptKey
    state: AttemptState
    updated_at_ns: Nanoseconds
    generation: Generation = Generation()
    prepared: Prepared | None = None
    quote_id: str | None = None
    quote_bytes: bytes | None = None
    payload_bytes: bytes | None = None


class Hold(Struct):
    day: Annotated[int, Meta(ge=0, le=NEVER)]
    network: str
    asset: str
    amount: Annotated[str, Meta(pattern=r"\A[0-9]{1,39}\Z")]
