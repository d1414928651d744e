"""The records in Net's stores, with only the fields that an import needs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.journal.values import NEVER, SECOND, Owner
from tallynode.wire.a2a.documents import Brief, State
from tallynode.wire.json_codec import U64, Hex32

# These bounds leave room to add a retention period to a time and still store it in the journal.
Seconds = Annotated[int, Meta(ge=0, le=NEVER // SECOND // 2)]
Nanoseconds = Annotated[int, Meta(ge=0, le=NEVER // 2)]


class NetOwner(Struct):
    """The owner of a task, as Net stores it."""

    kind: Literal["peer", "entity", "local"]
    node: U64 | None = None
    entity: Hex32 | None = None

    def __post_init__(self) -> None:
        if {"peer": self.node, "entity": self.entity, "local": ""}[self.kind] is None:
            raise ValueError(f"an owner of kind `{self.kind}` lacks its id")

    def to_owner(self) -> Owner:
        if self.kind == "peer":
            return Owner.peer(self.node or 0)
        return Owner(self.kind, bytes.fromhex(self.entity or ""))


class TaskRecordState(Struct):
    """The state of a record in Net's admission journal."""

    admission: Literal["reserved", "paid", "launched", "terminal", "reconcile"]
    expires_at: U64 = 0
    quote_id: str | None = None
    reason: str = ""
    state: State | None = None

    def __post_init__(self) -> None:
        if self.admission == "terminal" and self.state is None:
            raise ValueError("a terminal row lacks its `state`")


class TaskRecord(Struct):
    """A task in the `records` or `detached` table of Net's admission journal."""

    owner: NetOwner
    task_id: str
    service_id: str
    revision: str
    commitment: Hex32
    brief: Brief
    state: TaskRecordState
    updated_at: Seconds
    admission_id: str | None = None
    paid: bool = False  # This means that the service has a price, not that a payment arrived.
    retention_secs: U64 = 3600
    generation: U64 = 0


class LaunchRecord(Struct):
    """An entry in Net's launch ledger, which remains after the task's record is removed."""

    owner: NetOwner
    task_id: str
    commitment: Hex32
    launched_at: Seconds
    admission_id: str | None = None
    quote_id: str | None = None


class Verification(Struct):
    """One step of the verification of a payment in Net's payment engine."""

    signer: Hex32 | None = None


class QuoteRecord(Struct):
    """A quote for which Net's payment engine has received a payment."""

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
    """What Net's payment engine keeps of a redeemed quote after compacting its record."""

    capability: str
    caller_hex: Hex32
    input_hash: str | None = None
    redeemed_for: str | None = None


class AttemptKey(Struct):
    """Identifies a purchase by its requester, its provider and its task id."""

    caller_hex: Hex32
    provider_node: U64
    task_id: str


class Generation(Struct, frozen=True):
    """Tells apart successive purchase attempts for one task id."""

    seq: U64 = 0
    incarnation: str = ""


class NetReservation(Struct):
    """The provider's reservation, as Net's requester stores it."""

    admission_id: str
    expires_at: U64
    pricing_terms: str | None = None


class PreparedAttempt(Struct):
    """The brief of a purchase attempt, and the provider's reservation for that brief."""

    brief: Brief
    reservation: NetReservation


class SubmitRefusal(Struct):
    """Why a provider refused to run a task that was paid for."""

    message: str
    reason: str | None = None


class AttemptState(Struct):
    """How far a purchase attempt has got."""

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
    billing: Any = None  # This can be any JSON value, because an operator may have supplied it.
    last_error: str = ""
    reason: str = ""
    refusal: SubmitRefusal | None = None
    outcome: str = ""


class Attempt(Struct):
    """One attempt to buy a task, in Net's purchase store."""

    key: AttemptKey
    state: AttemptState
    updated_at_ns: Nanoseconds
    generation: Generation = Generation()
    prepared: PreparedAttempt | None = None
    quote_id: str | None = None
    quote_bytes: bytes | None = None
    payload_bytes: bytes | None = None


class SpendHold(Struct):
    """An amount that Net's spend policy has reserved against one day's limit."""

    day: Annotated[int, Meta(ge=0, le=NEVER)]
    network: str
    asset: str
    amount: Annotated[str, Meta(pattern=r"\A[0-9]{1,39}\Z")]
