"""One way to reach any market: this node's own, or the market of a peer."""

from collections.abc import Callable
from contextlib import suppress

import trio
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market import memberships
from tallynode.journal.market.memberships import MAX_PEERS, Memberships
from tallynode.journal.writer import Journal
from tallynode.node.market import operations as op
from tallynode.node.market.context import Caller
from tallynode.node.market.operations import Operation, P, R
from tallynode.node.market.rpc.client import RemoteMarkets
from tallynode.node.market.store import MarketStore
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_requests import MAX_PAGE
from tallynode.wire.admin.market_views import InboxSize, Info

ATTENTION_TIMEOUT_SECS = 1.0  # The node's status waits no longer than this for a peer's market.


class Markets:
    """Performs operations at any market, and remembers which markets this node uses.

    A market is named by its host's node id, and None stands for this node's own market.
    """

    def __init__(
        self,
        config: Callable[[], Config],
        journal: Journal,
        own: MarketStore | None,
        remote: RemoteMarkets,
    ) -> None:
        self._config = config
        self._journal = journal
        self._own = own
        self._remote = remote

    async def perform(
        self,
        at: int | None,
        operation: Operation[P, R],
        params: P,
        caller: Caller = None,
        key: str | None = None,
    ) -> R:
        """Raises Refused, or OutcomeUnknown if a write at a peer's market may have taken effect."""
        if at is None:
            if self._own is None:
                why = "this node hosts no market; it has no [market] in its config"
                raise Refused("no_market", why)
            reply = await self._own.perform(operation, params, caller, key)
        elif caller is not None:
            raise Refused("forbidden", "only this node's operator can act at a peer's market")
        else:
            reply = await self._remote.perform(at, operation, params, key)
            if operation is op.ADD_PROFILE or getattr(params, "actor", None):
                await self._remember(at)
        if isinstance(reply, Info):
            self._add_units(reply)
        return reply

    def is_current(self, at: int | None) -> bool:
        """Return False for a 0.1.0 market, or for a market to which there is no link."""
        return at is None or self._remote.is_current(at)

    def is_linked(self, at: int) -> bool:
        return self._remote.is_linked(at)

    def _add_units(self, info: Info) -> None:
        """Use this node's list of assets, because a market's decimals could multiply a price."""
        asset = self._config().assets.find(info.network or "", info.asset or "")
        info.symbol, info.decimals = (asset.symbol, asset.decimals) if asset else (None, None)

    def name_of(self, at: int) -> str:
        return next((peer.name for peer in self._config().peers if peer.node_id == at), str(at))

    def memberships(self) -> Memberships:
        return self._journal.read(memberships.get)

    async def use(self, at: int | None, profile: str | None) -> None:
        """Choose the default market and profile, once the market has confirmed both."""
        if profile is not None:
            profile = (await self.perform(at, op.BALANCE, requests.AsProfile(actor=profile))).name
        elif at is not None:
            await self.perform(at, op.INFO, requests.Request())
        await self._journal.write(
            lambda db: memberships.put(db, replace(memberships.get(db), peer=at, profile=profile))
        )

    async def _remember(self, at: int) -> None:
        def add(db: Db) -> None:
            known = memberships.get(db)
            peers = tuple(dict.fromkeys((*known.peers, at)))[-MAX_PEERS:]
            memberships.put(db, replace(known, peers=peers))

        # The operation has succeeded, and its reply matters more than the list of markets.
        with suppress(JournalUnavailable):
            if at not in self.memberships().peers:
                await self._journal.write(add)

    async def attention(self) -> list[InboxSize]:
        """Return the inboxes that are not empty, at every market that answers promptly."""
        found: list[InboxSize] = []

        async def ask(at: int | None) -> None:
            with trio.move_on_after(ATTENTION_TIMEOUT_SECS), suppress(Refused, JournalUnavailable):
                reply = await self.perform(at, op.ATTENTION, requests.CountInboxes())
                name = None if at is None else self.name_of(at)
                found.extend(replace(size, at=name) for size in reply.items[: MAX_PAGE + 1])

        markets: list[int | None] = [None] if self._own else []
        with suppress(JournalUnavailable):
            markets += filter(self.is_current, self.memberships().peers)
        async with trio.open_nursery() as nursery:
            for at in markets:
                nursery.start_soon(ask, at)
        return sorted(found, key=lambda size: (size.at or "", size.profile or ""))
