"""[[peers]], and what [node] says of relaying for them."""

from tallynode.config import values
from tallynode.config.model import RELAY_BYTES_PER_SEC, Peer
from tallynode.config.table import Table


def read_relay_rate(node: Table) -> int:
    rate = node.optional("relay_bytes_per_sec", values.integer(0, 1 << 40, " of bytes"))
    return RELAY_BYTES_PER_SEC if rate is None else rate


def read_peers(root: Table, own_node_id: int) -> tuple[Peer, ...]:
    peers = []
    names: dict[str, str] = {}
    node_ids: dict[int, str] = {}
    for entry in root.tables("peers"):
        table = entry.about("peer", "name")
        peer = _read_peer(table)
        if peer.node_id == own_node_id:
            raise table.error("node_id", "is this node's own id; run `tallynode id` on the peer")
        if peer.name in names:
            raise table.error("name", f"{names[peer.name]} has the same name")
        if peer.node_id in node_ids:
            raise table.error("node_id", f"{node_ids[peer.node_id]} has the same node id")
        names[peer.name] = node_ids[peer.node_id] = table.path
        peers.append(peer)
    return tuple(peers)


def _read_peer(table: Table) -> Peer:
    table.check_keys("[[peers]]")
    peer = Peer(
        table.required("name", _peer_name),
        table.required("node_id", values.node_id, "`tallynode id` on the peer prints it"),
        table.optional("address", values.remote_address),
        table.optional("noise_public_key", values.public_key),
        table.optional("sealed", values.boolean) or False,
    )
    if peer.address is not None and peer.noise_public_key is None:
        raise table.error(
            "noise_public_key",
            "is missing, and a peer with an address needs it; `tallynode id` on the peer prints it",
        )
    return peer


def _peer_name(value: object) -> str:
    name = values.name(value)
    if name.isdigit():
        raise ValueError("must not be all digits, which commands would take for a node id")
    if name.lower() == "any":
        raise ValueError('"any" is reserved; choose another name')
    return name
