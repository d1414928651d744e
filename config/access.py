"""[access], and whom a service is open to."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, get_args

from tallynode.config import values
from tallynode.config.model import Audience, Peer, Unproved
from tallynode.config.table import Table
from tallynode.wire.trust import Trust

T = TypeVar("T")

MAX_ALLOWED = 10_000

_LEVELS = {"claimed": Trust.CLAIMED, "proved": Trust.PROVED, "sealed": Trust.SEALED}
_POLICIES: Mapping[str, Unproved] = {name: name for name in get_args(Unproved)}


def _one_of(choices: Mapping[str, T]) -> Callable[[object], T]:
    def parse(value: object) -> T:
        if (word := values.string(value).lower()) not in choices:
            names = ", ".join(f'"{name}"' for name in choices)
            raise ValueError(f"must be one of {names}, not {values.show(value)}")
        return choices[word]

    return parse


def read_unproved(root: Table) -> Unproved:
    table = root.table("access")
    table.check_keys("[access]")
    return table.optional("unproved", _one_of(_POLICIES)) or "address_or_peer"


def _node_ids(value: object, peers: Sequence[Peer]) -> frozenset[int]:
    if not isinstance(value, list):
        raise ValueError('must be a list of peer names and node ids, such as ["bob", "1234"]')
    if len(value) > MAX_ALLOWED:
        raise ValueError(f"has more than {MAX_ALLOWED} entries; use a preflight")
    named = {peer.name: peer.node_id for peer in peers}
    for entry in value:
        if isinstance(entry, str) and entry not in named and not entry.isdigit():
            raise ValueError(f"{values.show(entry)} is no node id, and no name in [[peers]]")
    return frozenset(
        named[entry] if isinstance(entry, str) and entry in named else values.node_id(entry)
        for entry in value
    )


def read_audience(service: Table, peers: Sequence[Peer]) -> Audience:
    allow = service.optional("allow", lambda value: _node_ids(value, peers))
    level = service.optional("min_trust", _one_of(_LEVELS))
    if level is None:  # Any member can claim a listed id, so a list alone would keep nobody out.
        level = Trust.CLAIMED if allow is None else Trust.PROVED
    return Audience(allow, level)
