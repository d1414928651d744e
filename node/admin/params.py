"""What requests have in common: pages, and the names of peers, owners and orders."""

import re
from collections.abc import Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from tallynode.config.model import Config
from tallynode.journal.orders import Key
from tallynode.journal.values import Owner
from tallynode.node.daemon import Node
from tallynode.node.requester.requester import ANY
from tallynode.node.support.errors import Refused
from tallynode.wire.json_codec import MAX_U64

T = TypeVar("T")

Text = Annotated[str, Meta(max_length=4096)]


class Params(Struct, forbid_unknown_fields=True):
    pass


class PageParams(Params):
    after: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # The `next` of the page before.
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200


def cursor(rows: Sequence[tuple[int, T]], asked: PageParams) -> str | None:
    return str(rows[-1][0]) if len(rows) == asked.limit else None


def peer_id(config: Config, name: str) -> int:
    for peer in config.peers:
        if peer.name == name:
            return peer.node_id
    if re.fullmatch("[0-9]{1,20}", name) and int(name) <= MAX_U64:
        return int(name)
    names = ", ".join(peer.name for peer in config.peers[:20]) or "none"
    raise Refused("unknown_peer", f"{name!r} is no node id and no peer's name (peers: {names})")


def order_key(node: Node, peer: str, task_id: str) -> Key:
    if peer == ANY:
        return node.requester.chosen_key(task_id)
    return peer_id(node.config, peer), task_id


def owner_named(config: Config, name: str) -> Owner:
    if re.fullmatch("entity:[0-9a-f]{64}", name):
        return Owner("entity", bytes.fromhex(name.removeprefix("entity:")))
    return Owner("local", b"") if name == "local" else Owner.peer(peer_id(config, name))
