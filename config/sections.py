"""Reads the short tables of node.toml, such as [[peers]], [access] and [artifacts]."""

import grp
from collections.abc import Sequence
from ipaddress import ip_network
from typing import get_args

from tallynode.config import addresses, values
from tallynode.config.model import ANYWHERE, ArtifactSettings, HostPort, Networks, Peer, Unproved
from tallynode.config.table import Table

MAX_NETWORKS = 64
MAX_LISTED_NODES = 10_000
MAX_GROUP_ID = 2**32 - 2  # Linux reserves the next number to mean "no group".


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
        **table.settings(Peer),
        address=table.optional("address", addresses.remote_address),
        calls_from=table.optional("calls_from", networks) or (),
    )
    if peer.address is not None and peer.noise_public_key is None:
        raise table.error(
            "noise_public_key",
            "is missing, and a peer with an address needs it; `tallynode id` on the peer prints it",
        )
    return peer


def networks(value: object) -> Networks:
    if value == "anywhere":
        return ANYWHERE
    entries = value if isinstance(value, list) else [value]
    if len(entries) > MAX_NETWORKS:
        raise ValueError(f"lists at most {MAX_NETWORKS} addresses")
    found = []
    for entry in entries:
        try:
            found.append(ip_network(values.string(entry), strict=False))
        except ValueError:
            wanted = '"anywhere", or a list of IP addresses or networks such as ["192.0.2.0/24"]'
            raise ValueError(f"must be {wanted}, and {values.show(entry)} is not one") from None
    return tuple(found)


def node_ids(value: object, peers: Sequence[Peer]) -> frozenset[int]:
    if not isinstance(value, list):
        raise ValueError('must be a list of peer names and node ids, such as ["bob", "1234"]')
    if len(value) > MAX_LISTED_NODES:
        raise ValueError(f"has more than {MAX_LISTED_NODES} entries")
    named = {peer.name: peer.node_id for peer in peers}
    for entry in value:
        if isinstance(entry, str) and entry not in named and not entry.isdigit():
            raise ValueError(f"{values.show(entry)} is neither a node id nor a name in [[peers]]")
    return frozenset(
        named[entry] if isinstance(entry, str) and entry in named else values.node_id(entry)
        for entry in value
    )


def read_denied_providers(root: Table, peers: Sequence[Peer]) -> frozenset[int]:
    table = root.table("buying")
    table.check_keys("[buying]")
    return table.optional("deny", lambda value: node_ids(value, peers)) or frozenset()


def read_unproved(root: Table) -> Unproved:
    table = root.table("access")
    table.check_keys("[access]")
    policies: dict[str, Unproved] = {name: name for name in get_args(Unproved)}
    return table.optional("unproved", values.one_of(policies)) or "address"


def read_admin_group(root: Table) -> int | None:
    table = root.table("admin")
    table.check_keys("[admin]")
    return table.optional("read_group", _group_id)


def _group_id(value: object) -> int:
    if type(value) is not int:
        name = values.name(value)
        if not (name.isascii() and name.isdigit()):
            try:
                return grp.getgrnam(name).gr_gid
            except KeyError:
                raise ValueError(f"this host has no group named {values.show(name)}") from None
        value = int(name)
    return values.integer(0, MAX_GROUP_ID)(value)


def read_metrics_address(root: Table) -> HostPort | None:
    if "metrics" not in root:
        return None
    table = root.table("metrics")
    table.check_keys("[metrics]")
    hint = 'write an address such as "127.0.0.1:9750"'
    return table.required("listen", addresses.listen_address, hint)


def read_artifacts(root: Table) -> ArtifactSettings:
    table = root.table("artifacts")
    table.check_keys("[artifacts]")
    return ArtifactSettings(**table.settings(ArtifactSettings))
