"""The routes about links to other nodes."""

from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.views import PeerView
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import peers as api
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.trust import Trust


def _trust_name(trust: Trust | None) -> str | None:
    return None if trust is None else trust.name.lower()


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 2)


def _link_view(mesh: Mesh, peer: PeerView) -> api.LinkView:
    return api.LinkView(
        node_id=str(peer.node_id),
        name=peer.name,
        announced_name=mesh.announced_name(peer.node_id),
        connected=peer.connected,
        path=None if peer.trust is None else "relayed" if peer.relayed else "direct",
        via=None if peer.via is None else str(peer.via),
        address=peer.address,
        round_trip_ms=_milliseconds(peer.round_trip_secs),
        loss=peer.loss,
        trust=_trust_name(peer.trust),
        pin=_trust_name(peer.pin),
        heard_secs_ago=peer.heard_secs_ago,
        clock_ahead_secs=peer.clock_ahead_secs,
    )


def routes(config: Callable[[], Config], journal: Journal, mesh: Mesh) -> Routes:
    async def links(_: NoFields) -> api.LinkList:
        items = [_link_view(mesh, peer) for peer in mesh.peers()]
        return api.LinkList(items, len(mesh.providers(None)))

    async def ping(request: api.PingRequest) -> api.PingReply:
        node_id = peer_id(config(), request.peer)
        if node_id == config().identity.node_id:
            raise Refused("own_id", "that is this node's own id")
        result = await mesh.ping(node_id, request.count, request.timeout_secs)
        return api.PingReply(
            node_id=str(node_id),
            ok=result.failed_at is None,
            failed_at=result.failed_at,
            cause=result.cause,
            round_trips_ms=[_milliseconds(seconds) for seconds in result.round_trips],
            link=next(
                (_link_view(mesh, peer) for peer in mesh.peers() if peer.node_id == node_id), None
            ),
        )

    async def unpin(request: api.UnpinRequest) -> api.UnpinReply:
        node_id = peer_id(config(), request.peer)
        if any(peer.sealed and peer.node_id == node_id for peer in config().peers):
            cause = "its [[peers]] entry has `sealed = true`; remove that and `reload` first"
            raise Refused("still_sealed", f"{request.peer} would still have to be sealed: {cause}")
        pin = mesh.forget(node_id)
        await mesh.peer_store.save(journal)
        return api.UnpinReply(str(node_id), _trust_name(pin))

    return [
        Route(api.PEERS, links, read_only_handler=links),
        Route(api.PING, ping),
        Route(api.UNPIN, unpin),
    ]
