"""What the node reports about itself: its status, its metrics and its OpenAPI document."""

from typing import Literal

from msgspec import Struct

from tallynode.wire.admin.common import PriceView, TokenView
from tallynode.wire.admin.endpoint import Endpoint, NoFields
from tallynode.wire.admin.market_views import InboxSize

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class PeerStatus(Struct):
    """A peer that is configured or connected. `incompatible` says why it cannot be linked."""

    node_id: str
    name: str | None
    address: str | None
    connected: bool
    heard_secs_ago: float | None
    incompatible: str | None = None
    clock_ahead_secs: float | None = None  # How far the peer's clock is ahead of this node's.
    duplicate: str | None = None  # Where a second process runs with the peer's key.


class ServiceStatus(PriceView, kw_only=True):
    """A service that this node sells. `in_flight` is null while the journal cannot be read.

    A service sells only while its `state` is `ready`. `error` says why a service is `failing`.
    """

    service_id: str
    revision: str
    state: Literal["loading", "ready", "failing"] = "ready"  # An older daemon sends no state.
    error: str | None = None
    in_flight: int | None
    max_in_flight: int
    waiting: int = 0  # How many purchases are known to wait for a slot.


class QueueSizes(Struct, omit_defaults=True):
    """The unresolved queues' sizes, and the oldest entry's age. A default of 0 is left out."""

    tasks: int
    orders: int
    oldest_secs: int | None
    payouts: int = 0
    balances: int = 0

    @property
    def total(self) -> int:
        return self.tasks + self.orders + self.payouts + self.balances


class EarnedStatus(Struct):
    """The payments received in one asset, less the refunds."""

    network: str
    asset: str
    today: str
    total: str


class SpendStatus(Struct):
    """How much of one asset counts against today's spend limit."""

    network: str
    asset: str
    today: str
    max_per_day: str


class OrganisationStatus(Struct, kw_only=True):
    """The node's organisation. `fault` says why members would refuse the node's credentials."""

    id: str
    sell_to: Literal["members", "anyone"]
    buy_from: Literal["members", "anyone"]
    membership_expires_at: int
    dispatcher_grant_expires_at: int | None
    members_heard: int  # The other valid members whose private announcements the node holds.
    fault: str | None


class NodeStatus(Struct, kw_only=True):
    """The node's identity, health, peers, services and money."""

    version: str
    node_id: str
    entity_id: str
    noise_public_key: str
    listen: str
    settlement: str | None
    now: int
    uptime_secs: int
    stopping: bool
    running: int
    journal_error: str | None
    facilitator_error: str | None
    payouts_overdue: int
    peers: list[PeerStatus]
    services: list[ServiceStatus]
    earnings: list[EarnedStatus]
    spend: list[SpendStatus]
    awaiting_approval: int
    unresolved: QueueSizes
    counters: dict[str, int]
    tokens: list[TokenView]
    # The market inboxes that are not empty, here and at peers. A read-only caller gets none.
    market: tuple[InboxSize, ...] = ()
    duplicate: str | None = None  # A peer's report that this node's key is in use elsewhere.
    organisation: OrganisationStatus | None = None


STATUS = Endpoint("GET", "/v1/status", NoFields, NodeStatus, "Identity, peers and load.")
METRICS = Endpoint("GET", "/metrics", NoFields, bytes, "Metrics for Prometheus.", PROMETHEUS_TEXT)
OPENAPI = Endpoint("GET", "/v1/openapi.json", NoFields, bytes, "This document.")
