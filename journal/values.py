"""Small values that both admissions and orders store.

The field names of a stored record are part of the journal's format. Give each new field a default,
and keep the stored name of a renamed field with msgspec's `name=`.
"""

from typing import Literal, Self

from msgspec import Struct

SECOND = 10**9  # Every stored time is in Unix nanoseconds.
NEVER = 2**63 - 1
# As a `queue_from`, this puts a record in the unresolved queue however wrong the clock is.
AT_ONCE = 0

_MAX_HISTORY = 64


def day_of(now: int) -> int:
    """Return the number of whole UTC days since 1970."""
    return now // (86_400 * SECOND)


def node_bytes(node_id: int) -> bytes:
    return node_id.to_bytes(8, "big")


class Money(Struct, frozen=True):
    """An amount of one asset on one network."""

    network: str
    asset: str
    amount: str  # In atomic units, as decimal text. The number may need up to 128 bits.

    @property
    def units(self) -> int:
        return int(self.amount)

    def __str__(self) -> str:
        return f"{self.amount} {self.asset}"


class Tracking(Struct, frozen=True, omit_defaults=True):
    """What is known about a transfer of a real token whose outcome is not yet recorded."""

    reported: tuple[str, ...] = ()  # The transactions that the facilitator named, oldest first.
    found: str | None = None  # The transaction that a search of the chain's logs has found.
    next_block: int | None = None  # The block at which a search of the logs goes on.
    # For money that this node sends: the expiry of the authorization that the facilitator is
    # settling, in Unix seconds. The same authorization can be signed again from this value.
    valid_before: int | None = None

    @property
    def transaction(self) -> str | None:
        """The transaction that is most likely to hold the transfer."""
        return self.found or next(reversed(self.reported), None)


class Owner(Struct, frozen=True):
    """Who a task, an artifact or a market profile belongs to.

    `id` is a node id for a `peer`, a public key for an `entity`, and a name for a `local` owner.
    A `wallet` buys through the paywall, and its id is its address.
    """

    kind: Literal["peer", "local", "entity", "wallet"]
    id: bytes

    @classmethod
    def peer(cls, node_id: int) -> Self:
        return cls("peer", node_bytes(node_id))

    def __str__(self) -> str:
        if self.kind == "peer":
            return str(int.from_bytes(self.id, "big"))
        if self.kind == "wallet":
            return f"wallet:0x{self.id.hex()}"
        return f"entity:{self.id.hex()}" if self.kind == "entity" else "local"


# This node itself. It owns the runs of its agents, and the files that it uploads and downloads.
LOCAL = Owner("local", b"")

# What has happened to a record, oldest first, as pairs of a time and a description.
History = tuple[tuple[int, str], ...]


def noted(history: History, now: int, event: str) -> History:
    """Return the history with one more entry. A full history keeps its first and last entries."""
    if len(history) >= _MAX_HISTORY:
        history = history[:8] + history[9:]
    return (*history, (now, event))
