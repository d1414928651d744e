"""Routes about links to other nodes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.node.admin.http.routing import NoParams, Route
from tallynode.node.admin.params import Params, Text, peer_id
from tallynode.node.daemon import Node
from tallynode.node.mesh.link.ping import PingStep
from tallynode.node.mesh.views import PeerView
from tallynode.node.support.errors import Refused
from tallynode.wire.trust import Trust


class Link(Struct):
    node_id: str
    name: str | None
    connected: bool
    path: Literal["direct", "relayed"] | None  # Of the session in use, like all up to `trust`.
    via: str | None  # The node id of the neighbour that relays.
    address: str | None
    round_trip_ms: float | None
    loss: float | None  # The recent share of our packets that were lost.
    trust: str | None
    pin: str | None  # What its sessions must reach.
    heard_secs_ago: float | None


class Links(Struct):
    items: list[Link]
    announced: int  # How many other nodes we hold an announcement of.


class PingParams(Params):
    peer: Text
    count: Annotated[int, Meta(ge=1, le=20)] = 3
    timeout_secs: Annotated[float, Meta(gt=0, le=60)] = 5.0


class Ping(Struct):
    node_id: str
    ok: bool
    failed_at: PingStep | None
    cause: str | None
    round_trips_ms: list[float | None]
    link: Link | None


class UnpinParams(Params):
    peer: Text


class Unpinned(Struct):
    node_id: str
    pin: str | None  # The one that it had.


def _label(trust: Trust | None) -> str | None:
    return None if trust is None else trust.name.lower()


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 2)


def _link(it: PeerView) -> Link:
    return Link(
        node_id=str(it.node_id),
        name=it.name,
        connected=it.connected,
        path=None if it.trust is None else "relayed" if it.relayed else "direct",
        via=None if it.via is None else str(it.via),
        address=it.address,
        round_trip_ms=_ms(it.round_trip_secs),
        loss=it.loss,
        trust=_label(it.trust),
        pin=_label(it.pin),
        heard_secs_ago=it.heard_secs_ago,
    )


def routes(node: Node) -> list[Route[Any, Any]]:
    mesh = node.mesh

    async def links(_: NoParams) -> Links:
        return Links([_link(it) for it in mesh.peers()], len(mesh.providers(None)))

    async def ping(params: PingParams) -> Ping:
        node_id = peer_id(node.config, params.peer)
        if node_id == node.config.identity.node_id:
            raise Refused("own_id", "that is this node's own id")
        done = await mesh.ping(node_id, params.count, params.timeout_secs)
        link = next((_link(it) for it in mesh.peers() if it.node_id == node_id), None)
        trips = [_ms(seconds) for seconds in done.round_trips]
        return Ping(str(node_id), done.failed_at is None, done.failed_at, done.cause, trips, link)

    async def unpin(params: UnpinParams) -> Unpinned:
        node_id = peer_id(node.config, params.peer)
        if any(peer.sealed and peer.node_id == node_id for peer in node.config.peers):
            cause = "its [[peers]] entry has `sealed = true`; remove that and `reload` first"
            raise Refused("still_sealed", f"{params.peer} would still have to be sealed: {cause}")
        pin = mesh.forget(node_id)
        await mesh.peer_store.save(node.journal)
        return Unpinned(str(node_id), _label(pin))

    return [
        Route("GET", "/v1/peers", "Each link's path and health.", NoParams, Links, links, links),
        Route("POST", "/v1/ping", "Try the link to a peer.", PingParams, Ping, ping),
        Route("POST", "/v1/unpin", "Forget what a peer has proved.", UnpinParams, Unpinned, unpin),
    ]
