"""Builds a node from its parts, and starts them in order. Nothing else wires parts together."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial

import trio
from attrs import frozen

from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.config.load import require_reloadable
from tallynode.config.model import Config
from tallynode.journal import admissions, meta, orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.writer import Journal, RunBlocking, open_journal
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.store import ArtifactStore, Offload
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.reader import ChainAt, no_chain
from tallynode.node.executors.launcher import Launcher
from tallynode.node.market.agents import Agents
from tallynode.node.market.funding import Funding
from tallynode.node.market.market import Market
from tallynode.node.market.payouts import Payouts
from tallynode.node.market.rpc.calling import RemoteMarkets
from tallynode.node.market.rpc.serving import MarketServices
from tallynode.node.market.selling import MarketSelling
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.udp import Transport
from tallynode.node.observe.observer import Observer
from tallynode.node.provider.provider import Provider
from tallynode.node.recovery.offline import claim_journal
from tallynode.node.recovery.queues import QueueWatcher
from tallynode.node.requester.requester import Requester
from tallynode.node.settlement.settler import Settler
from tallynode.node.settlement.x402.facilitator import Web, no_web
from tallynode.wire.payments import funding


@frozen(kw_only=True)
class World:
    """Everything outside a node except its journal. A simulation passes stand-ins."""

    transport: Transport
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    launcher: Launcher
    settler: Settler  # Settles payments on the mock network.
    counters: Counter[str]
    offload: Offload = trio.to_thread.run_sync  # Runs file I/O and hashing.
    chain_at: ChainAt = no_chain
    web: Web = no_web  # Makes HTTP requests to the x402 facilitator.


class Node:
    """A running node: its mesh, provider, requester and market, and the few parts they share."""

    def __init__(
        self, config: Config, journal: Journal, world: World, nursery: trio.Nursery
    ) -> None:
        self.config, self.journal, self.world, self.nursery = config, journal, world, nursery
        self._recovered = False

        def current_config() -> Config:
            """Parts hold this function instead of a config, so that they follow a reload."""
            return self.config

        self.mesh = mesh = Mesh(
            identity=config.identity,
            psk=config.psk,
            peers=config.peers,
            transport=world.transport,
            now_ns=world.now_ns,
            random=world.random,
            counters=world.counters,
            address=config.advertise or config.listen,
            relay_bytes_per_sec=config.relay_bytes_per_sec,
        )
        self._access = access = Access(config, mesh.proven, world.counters)
        self.chain = ChainClients(current_config, world.chain_at)
        self.artifact_store = ArtifactStore(
            config.directory / layout.ARTIFACTS,
            journal,
            nursery,
            limits=lambda: self.config.artifacts,
            now_ns=world.now_ns,
            random=world.random,
            offload=world.offload,
        )
        self.queues = QueueWatcher(journal, world.launcher, world.now_ns, current_config)
        self.observer = Observer(self.queues, world.now_ns)

        self.market = Market(journal, lambda: self.config.market, world.now_ns, world.random)
        self.remote_markets = RemoteMarkets(mesh, config.identity, world.now_ns, world.random)
        selling = self._market_selling()
        self.provider = Provider(
            nursery=nursery,
            config=current_config,
            journal=journal,
            mesh=mesh,
            access=access,
            artifact_store=self.artifact_store,
            chain=self.chain,
            launcher=world.launcher,
            mock_settler=world.settler,
            web=world.web,
            now_ns=world.now_ns,
            random=world.random,
            counters=world.counters,
            on_change=self.observer.task_changed,
            market=selling,
        )
        self._agents = selling and Agents(self.market, selling, self.provider, current_config)
        self.requester = Requester(
            nursery=nursery,
            config=current_config,
            journal=journal,
            mesh=mesh,
            access=access,
            artifacts=self.artifact_store,
            chains=self.chain,
            now_ns=world.now_ns,
            random=world.random,
            on_order_change=self.observer.order_changed,
            on_unstored_refusal=partial(self.observer.order_ended, outcome="refused"),
        )
        mesh.serve_series()

    def _market_selling(self) -> MarketSelling | None:
        """Return None on a node that has never hosted a market."""
        if self.config.market is None:
            has_hosted = self.journal.read(lambda db: meta.get(db, meta.MARKET_UNIT)) is not None
            return MarketSelling(self.market, None) if has_hosted else None
        world, identity, access = self.world, self.config.identity, self._access
        offers = Funding(identity, self.market, self.chain, lambda: self.config.assets)
        self.mesh.serve(funding.OFFER_SERVICE, access.checking_session(offers.offer))
        served = MarketServices(self.market, identity.node_id, access, world.now_ns, world.counters)
        for service, handler in served.handlers().items():
            self.mesh.serve(service, handler)
        return MarketSelling(self.market, offers)

    async def start(self) -> None:
        """Recover from the last stop, and only then take requests from the mesh."""
        journal, nursery = self.journal, self.nursery
        nursery.start_soon(journal.run, self._resume, self.observer.tally.commits.observe)
        await journal.write(lambda db: claim_journal(db, self.config))
        if self._agents and self.config.market is not None:
            if not await journal.write(self.market.fix_unit):
                cause = "differs from the one that this market's ledger is in; put that back"
                raise ConfigError(self.config.path, "market.asset", cause)
            self._agents.check(self.config)
            await self._agents.add_profiles()
            nursery.start_soon(self.market.enforce_deadlines)
        await self.provider.recover()
        await self.artifact_store.recover()
        await self.mesh.peer_store.load(journal, self.world.now_ns())
        await nursery.start(self.mesh.run)
        self.requester.mesh_started()
        nursery.start_soon(self.mesh.peer_store.keep_saved, journal)
        self._recovered = True
        self._resume()
        if self._agents and self.config.market is not None:
            nursery.start_soon(self._agents.run)
            if self.config.settlement == "x402":
                nursery.start_soon(Payouts(journal, self.provider.x402).run)
        self.provider.start()
        nursery.start_soon(self.queues.run)

    def reconfigure(self, config: Config) -> None:
        """Apply a reloaded config. If this raises ConfigError, nothing has changed."""
        old = self.config
        require_reloadable(old, config)
        if self._agents:
            self._agents.check(config)
        self.provider.reconfigure(config)
        self.config = config
        self._access.configure(config)
        if self._agents:
            self._agents.wake()
        self.mesh.set_peers(config.peers)
        self.mesh.set_address(config.advertise or config.listen)
        self.mesh.set_relay_rate(config.relay_bytes_per_sec)
        if config.assets != old.assets:  # An order in doubt may now have a chain to ask.
            with suppress(JournalUnavailable):
                self.requester.resume()

    def _resume(self) -> None:
        """Carry on with what the journal holds, at the start and after each failed commit."""
        # Before recovery, a task that the last stop interrupted would be launched a second time.
        if not self._recovered:
            return
        self.observer.resume()
        self.provider.resume()
        self.requester.resume()
        if self._agents:
            self._agents.wake()


def own_journal(
    config: Config, run_blocking: RunBlocking, run_commit: RunBlocking | None = None
) -> AbstractContextManager[Journal]:
    """Lock the journal, and check that what the start relies on can be read."""
    return open_journal(
        config.directory / layout.JOURNAL,
        run_blocking,
        inspect=lambda db: (admissions.at_stake(db), orders.unfinished(db)),
        run_commit=run_commit,
    )


@asynccontextmanager
async def open_node(config: Config, journal: Journal, world: World) -> AsyncIterator[Node]:
    """Run a node. Leaving the block stops the node as a crash would, which loses nothing."""
    async with trio.open_nursery() as nursery:
        node = Node(config, journal, world, nursery)
        await node.start()
        yield node
        nursery.cancel_scope.cancel()
