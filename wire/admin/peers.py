"""The links to other nodes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields, Text

PingStep = Literal["key", "route", "resolve", "handshake", "identity", "echo"]


class PingRequest(AdminRequest):
    """Asks for `count` echoes from a peer."""

    peer: Text
    count: Annotated[int, Meta(ge=1, le=20)] = 3
    timeout_secs: Annotated[float, Meta(gt=0, le=60)] = 5.0


class UnpinRequest(AdminRequest):
    """Names the peer whose pinned level of trust is to be forgotten."""

    peer: Text


class LinkView(Struct):
    """The link to one peer. The fields from `path` to `trust` describe the session in use.

    `via` is the node id of the neighbour that relays. `loss` is the recent share of this node's
    packets that were lost. `pin` is the level of trust that every session with the peer must reach.
    `name` comes from [[peers]]. `announced_name` is what the peer calls itself, and proves nothing.
    """

    node_id: str
    name: str | None
    announced_name: str | None
    connected: bool
    path: Literal["direct", "relayed"] | None
    via: str | None
    address: str | None
    round_trip_ms: float | None
    loss: float | None
    trust: str | None
    pin: str | None
    heard_secs_ago: float | None
    clock_ahead_secs: float | None = None  # How far the peer's clock is ahead of this node's.


class LinkList(Struct):
    """Every link. `announced` counts the other nodes whose announcements this node holds."""

    items: list[LinkView]
    announced: int


class PingReply(Struct):
    """How a ping went. A round trip is null if its echo was lost."""

    node_id: str
    ok: bool
    failed_at: PingStep | None
    cause: str | None
    round_trips_ms: list[float | None]
    link: LinkView | None


class UnpinReply(Struct):
    """The peer, and the pin that it had before."""

    node_id: str
    pin: str | None


PEERS = Endpoint("GET", "/v1/peers", NoFields, LinkList, "Each link's path and health.")
PING = Endpoint("POST", "/v1/ping", PingRequest, PingReply, "Test the link to a peer.")
UNPIN = Endpoint("POST", "/v1/unpin", UnpinRequest, UnpinReply, "Forget what a peer has proved.")
