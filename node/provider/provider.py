"""The selling side of a node. `Provider` builds its parts and starts the effects of each commit.

A paid task passes through the parts in this order:

1. prepare: `services` decodes the call, and `admission` reserves a slot for the task. If the
   service is busy, `queue` decides who gets each slot that becomes free.
2. quote: `quotes` signs a price for that reservation.
3. pay: `pay` records the payment, and `transfers` has a settler collect it.
4. submit: `admission` checks the proof of payment and commits the claim.
5. launch: `launch` runs the task and records its outcome, and `notify` tells the requester.

Each of these steps that changes the admission is an event in `lifecycle`, committed by `store`.
For a task that a prepaid balance pays, `prepaid/` makes steps 1 to 4 one call and one commit.
For a task that is bought at the paywall, `web_sales` takes the requester's part in these steps.
"""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import trio

from tallynode.config.model import Config
from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Phase, Terms
from tallynode.journal.values import Owner
from tallynode.journal.writer import Journal
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.service import BlobService
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.artifacts.tasks import TaskFiles
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.http import Web
from tallynode.node.executors.launcher import Launcher
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.provider import lifecycle, recovery, stop
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.events import Effect
from tallynode.node.provider.follow import FollowServices
from tallynode.node.provider.health import ServiceHealth
from tallynode.node.provider.inputs import InputChecker
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.live import TaskFollower
from tallynode.node.provider.manual_refunds import manual_refunds
from tallynode.node.provider.notify import CompletionNotifier
from tallynode.node.provider.operator import Operator
from tallynode.node.provider.pay import PayService
from tallynode.node.provider.prepaid.service import PrepaidService
from tallynode.node.provider.prepaid.vouchers import Vouchers
from tallynode.node.provider.prepaid.withdrawals import return_abandoned
from tallynode.node.provider.quotes import QuoteService
from tallynode.node.provider.refund_notes import deliver_notes, deliver_to_linked_peers
from tallynode.node.provider.results import ResultTracker
from tallynode.node.provider.services import TaskServices
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.task_calls import CallServices, Purchaser
from tallynode.node.provider.transfers import Transfers
from tallynode.node.provider.web_sales import WebSales
from tallynode.node.settlement.settler import Settler, Settlers
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.wire import artifacts
from tallynode.wire.a2a import extensions, live
from tallynode.wire.a2a.documents import Brief, Record
from tallynode.wire.payments import pay, prepaid, quote

log = logging.getLogger(__name__)


class MarketExtension(Protocol):
    """What a market on this node adds to selling. A node with no market has no extension."""

    def funding_terms(self, brief: Brief) -> Terms | str | None:
        """Return the terms of a task that funds a profile, or the reason for refusing the task.

        Return None if the market does not offer funding.
        """

    def task_record(self, owner: Owner, task_id: str) -> Record | None:
        """Return a market task as `net.a2a.status` reports it, or None if there is no such task."""

    def admission_changed(self, transaction: Transaction, old: Admission, new: Admission) -> None:
        """Write what follows from a change to an admission, in the same transaction."""


class Provider:
    """Everything that a node needs to sell tasks.

    `config` returns the current config, so that the parts follow a reload. `on_change` receives an
    admission before and after each change, once that change is on disk.
    """

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        journal: Journal,
        mesh: Mesh,
        access: Access,
        artifact_store: ArtifactStore,
        chain: ChainClients,
        launcher: Launcher,
        mock_settler: Settler,
        web: Web,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        counters: Counter[str],
        on_change: Callable[[Admission | None, Admission | None], None],
        market: MarketExtension | None,
        purchaser: Purchaser,
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._mesh = mesh
        self._launcher = launcher
        self._on_change = on_change
        self._random = random
        identity = config().identity

        self.catalog = catalog = Catalog(config(), market.funding_terms if market else None)
        self.store = store = AdmissionStore(
            journal, now_ns, self._after_commit, market.admission_changed if market else None
        )
        self.files = TaskFiles(artifact_store)
        self._notifier = CompletionNotifier(nursery, mesh, lambda key: self.tasks.is_active(key))
        calls = CallServices(
            nursery=nursery,
            mesh=mesh,
            launcher=launcher,
            purchaser=purchaser,
            now_ns=now_ns,
            on_question=self._notifier.status_changed,
        )
        self.tasks: TaskLauncher = TaskLauncher(calls, store, catalog, self.files)
        self.health = ServiceHealth(nursery, catalog, launcher)
        self.inputs = InputChecker(catalog, launcher)
        self.admission = admission = AdmissionControl(
            node_id=identity.node_id,
            store=store,
            catalog=catalog,
            tasks=self.tasks,
            health=self.health,
            inputs=self.inputs,
            launcher=launcher,
            files=self.files,
            random=random,
        )
        self.x402 = X402Settler(config, chain, web, now_ns, counters)
        settlers = Settlers(config, {"mock": mock_settler, "x402": self.x402})
        self._transfers = transfers = Transfers(nursery, identity, store, settlers)
        self.operator = Operator(identity, store, self.tasks, transfers, settlers)

        self.web_sales = WebSales(
            nursery=nursery,
            config=config,
            store=store,
            catalog=catalog,
            admission=admission,
            inputs=self.inputs,
            files=self.files,
            settlers=settlers,
            transfers=transfers,
        )

        market_record = market.task_record if market else None
        self.results = results = ResultTracker(store, mesh, access)
        services = TaskServices(
            store,
            catalog,
            self.inputs,
            admission,
            self.tasks,
            results,
            access,
            counters,
            market_record,
        )
        quotes = QuoteService(identity, store, settlers, access, counters)
        payments = PayService(
            identity, store, quotes, transfers, settlers, admission.early_claim, access, counters
        )
        vouchers = Vouchers(identity, store, catalog, admission, random, counters)
        balances = PrepaidService(identity, store, catalog, vouchers, access, counters)
        blobs = BlobService(
            artifact_store, self.files, admission.terms_for, results, access, counters
        )
        for name, handler in services.handlers().items():
            mesh.serve_protected(name, handler)
        mesh.serve(quote.SERVICE, quotes.handle)
        mesh.serve(pay.SERVICE, payments.handle)
        mesh.serve_protected(prepaid.SERVICE, access.reporting_denials(balances.handle))
        mesh.serve_protected(artifacts.SERVICE, access.reporting_denials(blobs.handle))
        mesh.serve_protected(extensions.AWAIT, access.checking_session(self._notifier.handle_await))
        mesh.serve_protected(extensions.STORED, access.reporting_denials(results.handle_stored))
        following = FollowServices(store, self.tasks, access)
        mesh.serve_protected(live.FOLLOW, access.reporting_denials(following.handle_follow))
        mesh.serve_protected(live.REPLY, access.reporting_denials(following.handle_reply))
        mesh.set_metadata(catalog.adverts)

    @property
    def running_tasks(self) -> int:
        """The number of tasks that are running, or whose outcome is not yet on disk."""
        return self.tasks.active

    @property
    def stopping(self) -> bool:
        """Whether the provider is draining, and therefore admits no more tasks."""
        return self.store.stopping

    @property
    def facilitator_error(self) -> str | None:
        """Why the x402 facilitator could not settle this node's prices when it was last asked."""
        return self.x402.readiness.error

    def follow(self, key: Key, *, as_buyer: bool = False) -> TaskFollower:
        """Follow a launched task. A buyer gets no log, and has then read the task's output."""
        return TaskFollower(self.tasks.live.get(key), as_buyer=as_buyer)

    async def check_settlement(self, config: Config) -> None:
        """Raise ConfigError if the facilitator that `config` names cannot settle its prices."""
        await self.x402.readiness.check(config)

    async def recover(self) -> None:
        """Record what the last stop interrupted. Call this once, before the mesh takes requests."""
        await self.check_settlement(self._config())
        await recovery.recover(self.store)
        self._launcher.keep(self.catalog.programs)

    def start(self) -> None:
        """Start the background tasks. Call this once, when the mesh is running."""
        self._nursery.start_soon(self.x402.readiness.watch)
        self._nursery.start_soon(recovery.sweep, self.store)
        self._nursery.start_soon(deliver_notes, self.store, self._mesh)
        self._nursery.start_soon(self.results.run)
        identity = self._config().identity
        self._nursery.start_soon(return_abandoned, identity, self.store, self._random)
        self._nursery.start_soon(self._apply_refund_settings)

    def resume(self) -> None:
        """Start every effect that the journal asks for and that this process is not carrying out.

        Call this after `recover`, and again after a failed commit, which may have reached the disk
        without its effects being started.
        """
        for admission in self.store.read(admissions.in_progress):
            if admission.phase is Phase.RUNNING:
                self.tasks.adopt(admission)
            elif lifecycle.pending_effect(admission) is not None:
                self._transfers.start(admission)
        self.web_sales.resume()

    def reconfigure(self, config: Config) -> None:
        """Sell what `config` lists. If this raises ConfigError, nothing has changed."""
        self.catalog.replace(config)
        self.health.forget_old_programs()
        self.inputs.forget_old_programs()
        self._mesh.set_metadata(self.catalog.adverts)
        self._launcher.keep(self.catalog.programs)
        self._nursery.start_soon(self._transfers.retry_all)
        self._nursery.start_soon(self._apply_refund_settings)

    async def drain(self, hurry: trio.Event) -> list[Key]:
        """Wait for the running tasks before a stop, and return those that were not recorded."""
        timeout_secs = self._config().stop_timeout_secs
        unrecorded = await stop.drain(
            self.store, self.tasks, self._send_refunds, timeout_secs, hurry
        )
        await self.results.record_reads()
        return unrecorded

    async def _send_refunds(self) -> None:
        await self._transfers.wait_for_new_refunds()
        await deliver_to_linked_peers(self.store, self._mesh)

    async def _apply_refund_settings(self) -> None:
        for manual in manual_refunds(self._config()):
            log.warning("%s", manual)
        await recovery.shorten_deadlines(self.store, self.catalog.served.values())

    def _after_commit(
        self, old: Admission | None, new: Admission | None, effect: Effect | None
    ) -> None:
        if new is not None and effect is Effect.LAUNCH:
            self.tasks.launch(new)
        elif new is not None and effect is not None:
            self._transfers.start(new)
        self._on_change(old, new)
        if new is not None and new.owner.kind == "wallet":
            self.web_sales.admission_changed(new)
        if old is not None:
            self.admission.queue.admission_changed(old, new)
        if old is not None and new is not None and new.outcome not in (None, old.outcome):
            self._notifier.status_changed(new)
