"""The nursery tree: the only place where parts are wired together, and where the world comes in."""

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
from tallynode.journal import admissions, orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.writer import Journal, RunBlocking, open_journal
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.service import BlobService
from tallynode.node.artifacts.store import ArtifactStore, Offload
from tallynode.node.artifacts.tasks import TaskFiles
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.reader import ChainAt, no_chain
from tallynode.node.executors.launcher import Launcher
from tallynode.node.market.agents import Agents
from tallynode.node.market.funding import Funding
from tallynode.node.market.market import Market
from tallynode.node.market.payouts import Payouts
from tallynode.node.market.rpc.calling import RemoteMarkets
from tallynode.node.market.rpc.serving import MarketServices
from tallynode.node.market.rpc.status import market_record
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.dispatch import Handler
from tallynode.node.mesh.udp import Transport
from tallynode.node.observe.observer import Observer
from tallynode.node.provider import recovery
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.drain import drain
from tallynode.node.provider.events import Effect
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.notify import CompletionNotifier
from tallynode.node.provider.operator import Operator
from tallynode.node.provider.services import Services
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.recovery.offline import claim_journal
from tallynode.node.recovery.queues import QueueWatcher
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.selection.finder import adverts
from tallynode.node.settlement.pay import PayService
from tallynode.node.settlement.quotes import Quotes
from tallynode.node.settlement.refund_notes import deliver_notes
from tallynode.node.settlement.settler import Settler
from tallynode.node.settlement.transfers import Transfers
from tallynode.node.settlement.x402.facilitator import Web, no_web
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.wire import artifacts
from tallynode.wire.a2a import extensions
from tallynode.wire.payments import funding, pay, quote


@frozen(kw_only=True)
class World:
    """Everything that a node touches but its journal. A simulation passes its own."""

    transport: Transport
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    launcher: Launcher
    settler: Settler
    counters: Counter[str]
    offload: Offload = trio.to_thread.run_sync  # Runs file I/O and hashing.
    chain_at: ChainAt = no_chain
    web: Web = no_web  # For the facilitator.


class Node:
    def __init__(
        self, config: Config, journal: Journal, world: World, nursery: trio.Nursery
    ) -> None:
        self.config, self.journal, self.world, self.nursery = config, journal, world, nursery
        self.on_reconfigure: Callable[[Config], None] = lambda config: None
        # Each uses only the parts that were made before it.
        self._wire_mesh()
        self._wire_artifacts()
        self._wire_selling()
        self._wire_market()
        self._wire_observer()
        self._wire_buying()
        self._serve_sales()
        if config.market is not None:
            self._serve_market()
        self.mesh.serve_series()

    def _current_config(self) -> Config:
        """Parts hold this, and not a config, so that they follow a reload."""
        return self.config

    def _wire_mesh(self) -> None:
        config, world = self.config, self.world
        self.mesh = Mesh(
            identity=config.identity,
            psk=config.psk,
            peers=config.peers,
            transport=world.transport,
            now_ns=world.now_ns,
            random=world.random,
            counters=world.counters,
        )
        self._configure_mesh()
        self.access = Access(config, self.mesh.proven, world.counters)

    def _wire_artifacts(self) -> None:
        self.store = store = ArtifactStore(
            self.config.directory / layout.ARTIFACTS,
            self.journal,
            self.nursery,
            limits=lambda: self.config.artifacts,
            now_ns=self.world.now_ns,
            random=self.world.random,
            offload=self.world.offload,
        )
        self.task_files = TaskFiles(store)

    def _wire_selling(self) -> None:
        config, world, identity = self._current_config, self.world, self.config.identity
        self.catalog = catalog = Catalog(self.config)
        self.mesh.set_metadata(adverts(catalog.offers))
        self.book = book = AdmissionStore(self.journal, world.now_ns)
        self.runner = TaskLauncher(self.nursery, book, catalog, world.launcher, self.task_files)
        self.purse = ChainClients(config, world.chain_at)
        self.cashier = X402Settler(config, self.purse, world.web, world.now_ns, world.counters)
        self._transfers = Transfers(self.nursery, identity, book, world.settler, self.cashier)
        self.operator = Operator(book, self._transfers)
        book.performers = {
            Effect.LAUNCH: self.runner.launch,
            Effect.SETTLE: self._transfers.start,
            Effect.REFUND: self._transfers.start,
        }
        self.gate = AdmissionControl(
            node_id=identity.node_id,
            book=book,
            catalog=catalog,
            runner=self.runner,
            launcher=world.launcher,
            files=self.task_files,
            random=world.random,
        )
        self._services = Services(
            book, catalog, self.gate, self.runner, self.access, world.counters
        )

    def _wire_buying(self) -> None:
        self.requester = Requester(
            nursery=self.nursery,
            config=self._current_config,
            journal=self.journal,
            mesh=self.mesh,
            access=self.access,
            artifacts=self.store,
            chains=self.purse,
            now_ns=self.world.now_ns,
            random=self.world.random,
            on_order_change=self.observer.order_changed,
            on_unstored_refusal=partial(self.observer.order_ended, outcome="refused"),
        )

    def _wire_market(self) -> None:
        """Also on a node that hosts none: it may trade at others, or have hosted one before."""
        world, identity = self.world, self.config.identity
        self.market = Market(self.journal, lambda: self.config.market, world.now_ns, world.random)
        self.agents = Agents(
            self.market, self.book, self.catalog, self.gate, self.runner, self._current_config
        )
        self.remote_markets = RemoteMarkets(self.mesh, identity, world.now_ns, world.random)

    def _wire_observer(self) -> None:
        world = self.world
        self.queues = QueueWatcher(self.journal, world.launcher, world.now_ns, self._current_config)
        self.observer = observer = Observer(self.queues, world.now_ns)
        self.book.listeners.append(observer.task_changed)
        self.journal.on_commit = observer.tally.commits.observe

    def _serve_sales(self) -> None:
        identity, counters = self.config.identity, self.world.counters
        book, access = self.book, self.access
        quotes = Quotes(identity, book, self.cashier, counters)
        till = PayService(identity, book, quotes, self._transfers, self.cashier, counters)
        blobs = BlobService(self.store, self.task_files, book, self.gate, access, counters)
        tidings = CompletionNotifier(self.nursery, self.mesh, self.runner)
        book.listeners.append(tidings.notice)
        self._serve_all(self._services.handlers())
        self.mesh.serve(quote.SERVICE, quotes.handle)
        self.mesh.serve(pay.SERVICE, till.handle)
        self.mesh.serve(artifacts.SERVICE, access.reporting_denials(blobs.handle))
        self.mesh.serve(extensions.AWAIT, access.checking_session(tidings.handle_await))

    def _serve_market(self) -> None:
        world, identity, access = self.world, self.config.identity, self.access
        desk = Funding(identity, self.market, self.purse, lambda: self.config.assets)
        self.catalog.funding = desk.resolve
        self.mesh.serve(funding.OFFER_SERVICE, access.checking_session(desk.offer))
        self._services.market_record = partial(market_record, self.market)
        served = MarketServices(self.market, identity.node_id, access, world.now_ns, world.counters)
        self._serve_all(served.handlers())

    def _serve_all(self, handlers: dict[str, Handler]) -> None:
        for service, handler in handlers.items():
            self.mesh.serve(service, handler)

    async def start(self) -> None:
        """Recover first: no request is taken before the journal says what is true now."""
        self.nursery.start_soon(self.journal.run)
        await self.journal.write(lambda db: claim_journal(db, self.config))
        if self.config.market is not None:
            if not await self.journal.write(self.market.fix_unit):
                cause = "differs from the one that this market's ledger is in; put that back"
                raise ConfigError(self.config.path, "market.asset", cause)
            self.agents.check(self.config)
            await self.agents.add_profiles()
            self.nursery.start_soon(self.market.enforce_deadlines)
        await self.cashier.readiness.check(self.config)
        await recovery.recover(self.book)
        await self.store.recover()
        self.world.launcher.keep(self.catalog.programs)
        await self.mesh.peer_store.load(self.journal, self.world.now_ns())
        await self.nursery.start(self.mesh.run)
        self.requester.mesh_started()
        self.nursery.start_soon(self.mesh.peer_store.keep_saved, self.journal)
        self._resume()
        self.journal.on_reopen = self._resume
        if self.config.market is not None:
            self.nursery.start_soon(self.agents.run)
            if self.cashier.is_real:
                self.nursery.start_soon(Payouts(self.journal, self.cashier).run)
        self.nursery.start_soon(self.cashier.readiness.watch)
        self.nursery.start_soon(recovery.sweep, self.book)
        self.nursery.start_soon(deliver_notes, self.book, self.mesh)
        self.nursery.start_soon(self.queues.run)

    async def drain(self, hurry: trio.Event) -> None:
        await drain(self.book, self.runner, self.config.stop_timeout_secs, hurry)

    def reconfigure(self, config: Config) -> None:
        """Raises ConfigError, and then changes nothing."""
        old = self.config
        require_reloadable(old, config)
        self.agents.check(config)
        self.catalog.replace(config)
        self.config = config
        self.access.configure(config)
        self.agents.wake()
        self._configure_mesh()
        self.mesh.set_metadata(adverts(self.catalog.offers))
        self.world.launcher.keep(self.catalog.programs)
        self._transfers.wake()
        if config.assets != old.assets:  # An order in doubt may now have a chain to ask.
            with suppress(JournalUnavailable):
                self.requester.resume()
        self.on_reconfigure(config)

    def _configure_mesh(self) -> None:
        self.mesh.set_peers(self.config.peers)
        self.mesh.set_address(self.config.advertise or self.config.listen)
        self.mesh.set_relay_rate(self.config.relay_bytes_per_sec)

    def _resume(self) -> None:
        self.observer.resume()
        recovery.resume(self.book, self.runner)
        self.requester.resume()
        self.agents.wake()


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
    """Leaving stops the node as a crash would. Whatever it was doing is in the journal."""
    async with trio.open_nursery() as nursery:
        node = Node(config, journal, world, nursery)
        await node.start()
        yield node
        nursery.cancel_scope.cancel()
