"""Builds a node from its parts, and starts them in order. Nothing else wires parts together."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import trio
from attrs import frozen

from tallynode.config import layout
from tallynode.config.load import require_reloadable
from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.thread import AdaptiveCommitter
from tallynode.journal.writer import Journal, RunBlocking, open_journal
from tallynode.node.access.guard import Access
from tallynode.node.admin.params import peer_id
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.http import Web, no_web
from tallynode.node.chain.reader import ChainAt, no_chain
from tallynode.node.executors.launcher import Launcher
from tallynode.node.market.hires import HireInputs
from tallynode.node.market.markets import Markets
from tallynode.node.market.remote_agents import RemoteAgents, RemoteAgentWorker
from tallynode.node.market.rpc.client import RemoteMarkets
from tallynode.node.market.selling import former_market
from tallynode.node.mesh.membership.membership import Membership
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.udp import Transport
from tallynode.node.observe.observer import Observer
from tallynode.node.provider.provider import Provider
from tallynode.node.recovery.offline import claim_journal
from tallynode.node.recovery.queues import QueueWatcher
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.task_purchases import TaskPurchases
from tallynode.node.settlement.settler import Settler

if TYPE_CHECKING:
    from tallynode.node.market.market import Market


@frozen(kw_only=True)
class World:
    """Everything outside a node except its journal. A simulation passes stand-ins."""

    transport: Transport
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    launcher: Launcher
    settler: Settler  # Settles payments on the mock network.
    counters: Counter[str]
    offload: RunBlocking = trio.to_thread.run_sync  # Runs file I/O and hashing.
    chain_at: ChainAt = no_chain
    web: Web = no_web  # Makes HTTP requests to the x402 facilitator.
    fetch_web: Web = no_web  # Makes the HTTP requests of `fetch`, which may take minutes.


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
            name=config.name,
            organisation=config.organisation,
            address=config.advertise or config.listen,
            relay_bytes_per_sec=config.relay_bytes_per_sec,
        )
        self.membership = Membership(
            config=config,
            mesh=mesh,
            now_ns=world.now_ns,
            random=world.random,
            offload=world.offload,
            counters=world.counters,
        )
        self._access = access = Access(
            config, mesh.proven, mesh.announces_host, world.transport, world.counters
        )
        self.chain = ChainClients(current_config, world.chain_at, journal)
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

        self.market: Market | None = None
        if config.market is not None:
            from tallynode.node.market import market  # Most nodes host no market.

            self.market = market.Market(
                nursery=nursery,
                config=current_config,
                journal=journal,
                mesh=mesh,
                access=access,
                chain=self.chain,
                artifact_store=self.artifact_store,
                now_ns=world.now_ns,
                random=world.random,
                counters=world.counters,
            )
        selling = (
            self.market.selling
            if self.market
            else former_market(journal, world.now_ns, world.random)
        )
        self.requester = Requester(
            nursery=nursery,
            config=current_config,
            journal=journal,
            mesh=mesh,
            access=access,
            artifacts=self.artifact_store,
            chains=self.chain,
            web=world.fetch_web,
            now_ns=world.now_ns,
            random=world.random,
            on_order_change=self.observer.order_changed,
            on_unstored_refusal=partial(self.observer.order_ended, outcome="refused"),
        )
        self._task_purchases = TaskPurchases(
            nursery=nursery,
            config=current_config,
            journal=journal,
            requester=self.requester,
            peer_id=peer_id,
            now_ns=world.now_ns,
            random=world.random,
        )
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
            purchaser=self._task_purchases,
        )
        uploader = self.requester.uploader
        self.remote_markets = RemoteMarkets(
            mesh, config.identity, uploader, world.now_ns, world.random
        )
        own_market = self.market.store if self.market else None
        self.markets = Markets(current_config, journal, own_market, self.remote_markets)
        self._hire_inputs = HireInputs(self.artifact_store, uploader)
        make_worker = partial(
            RemoteAgentWorker,
            config=current_config,
            markets=self.markets,
            provider=self.provider,
            access=access,
            organisation=mesh.organisation,
            store=self.artifact_store,
            inputs=self._hire_inputs,
        )
        self._remote_agents = RemoteAgents(nursery, make_worker)
        mesh.serve_series()

    async def start(self) -> None:
        """Recover from the last stop, and only then take requests from the mesh."""
        journal, nursery = self.journal, self.nursery
        nursery.start_soon(journal.run, self._resume, self.observer.totals.commits.observe)
        await journal.write(lambda db: claim_journal(db, self.config))
        if self.market:
            await self.market.recover()
        await self.provider.recover()
        await self.artifact_store.recover()
        await self.mesh.peer_store.load(journal, self.world.now_ns())
        self.membership.store.load(self.config.psk)
        await nursery.start(self.mesh.run)
        nursery.start_soon(self.membership.run)
        self.requester.mesh_started()
        nursery.start_soon(self.mesh.peer_store.keep_saved, journal)
        self._recovered = True
        self._resume()
        if self.market:
            self.market.start(self.provider, self._hire_inputs)
        self._remote_agents.configure(self.config)
        self.provider.start()
        self.requester.start()
        nursery.start_soon(self.queues.run)

    def reconfigure(self, config: Config) -> None:
        """Apply a reloaded config. If this raises ConfigError, nothing has changed."""
        old = self.config
        require_reloadable(old, config)
        if self.market:
            self.market.check_config(config)
        self.provider.reconfigure(config)
        self.config = config
        self._access.configure(config)
        if self.market:
            self.market.resume()
        self._remote_agents.configure(config)
        self.mesh.set_peers(config.peers)
        self.mesh.set_name(config.name)
        self.mesh.set_organisation(config.organisation)
        self.nursery.start_soon(self.membership.store.reload, config.psk)
        self.mesh.set_address(config.advertise or config.listen)
        self.mesh.set_relay_rate(config.relay_bytes_per_sec)
        with suppress(JournalUnavailable):
            if config.assets != old.assets:  # An order in doubt may now have a chain to ask.
                self.requester.resume()
            elif (config.spend, config.peers) != (old.spend, old.peers):
                self.requester.balances.resume()

    def _resume(self) -> None:
        """Carry on with what the journal holds, at the start and after each failed commit."""
        # Before recovery, a task that the last stop interrupted would be launched a second time.
        if not self._recovered:
            return
        self.observer.resume()
        self.provider.resume()
        self.requester.resume()
        self._task_purchases.resume()
        if self.market:
            self.market.resume()


def own_journal(
    config: Config, run_blocking: RunBlocking, committer: AdaptiveCommitter | None = None
) -> AbstractContextManager[Journal]:
    """Lock the journal, and check that what the start relies on can be read."""
    return open_journal(
        config.directory / layout.JOURNAL,
        run_blocking,
        inspect=lambda db: sum(1 for _ in chain(admissions.at_stake(db), orders.unfinished(db))),
        committer=committer,
    )


@asynccontextmanager
async def open_node(config: Config, journal: Journal, world: World) -> AsyncIterator[Node]:
    """Run a node. Leaving the block stops the node as a crash would, which loses nothing."""
    async with trio.open_nursery() as nursery:
        node = Node(config, journal, world, nursery)
        await node.start()
        yield node
        nursery.cancel_scope.cancel()
