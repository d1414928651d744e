"""Turns the names that requests use for peers and owners into ids, and fills pages."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from tallynode.config.model import Config
from tallynode.journal.values import LOCAL, Owner
from tallynode.node.requester.web.request import provider_id
from tallynode.node.support.errors import Refused
from tallynode.wire.json_codec import MAX_U64

T = TypeVar("T")

# A filtered page reads at most this many records, so that the daemon's other work is not delayed.
MAX_RECORDS_READ = 1000


def peer_id(config: Config, name: str) -> int:
    """Return the node id that `name` means. It is a peer's name, a node id or a URL."""
    for peer in config.peers:
        if peer.name == name:
            return peer.node_id
    if re.fullmatch("[0-9]{1,20}", name) and int(name) <= MAX_U64:
        return int(name)
    if name.startswith(("http://", "https://")):
        return provider_id(name)
    names = ", ".join(peer.name for peer in config.peers[:20]) or "none"
    raise Refused("unknown_peer", f"{name!r} is no node id and no peer's name (peers: {names})")


def owner_named(config: Config, name: str) -> Owner:
    """Return the owner of a sold task: `entity:HEX`, `wallet:ADDRESS`, `local` or a peer."""
    if re.fullmatch("wallet:0x[0-9a-fA-F]{40}", name):
        return Owner("wallet", bytes.fromhex(name.removeprefix("wallet:0x")))
    if re.fullmatch("entity:[0-9a-f]{64}", name):
        return Owner("entity", bytes.fromhex(name.removeprefix("entity:")))
    return LOCAL if name == "local" else Owner.peer(peer_id(config, name))


def filtered_page(
    read: Callable[[int, int], Sequence[tuple[int, T]]],
    is_wanted: Callable[[T], bool],
    after: int,
    limit: int,
) -> tuple[list[T], int | None]:
    """Return up to `limit` wanted records, and the position after which the next page begins.

    `read` takes a position and a limit. A page may be short, or empty, and still not be the last.
    """
    found: list[T] = []
    records_read = 0
    while records_read < MAX_RECORDS_READ:
        size = MAX_RECORDS_READ - records_read if records_read else limit
        rows = read(after, size)
        records_read += size
        for position, record in rows:
            after = position
            if is_wanted(record):
                found.append(record)
                if len(found) == limit:
                    return found, after
        if len(rows) < size:
            return found, None
    return found, after
