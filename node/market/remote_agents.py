"""Agents whose profiles are at the markets of peers.

A peer's market cannot share a transaction with this node's journal. So an agent keeps no record of
its own: it polls its inbox, and derives each step from the task at the market and from the run's
admission here. The run's task id contains the market task's id, so a second run is impossible.
"""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import trio
from blake3 import blake3

from tallynode.config.model import Config, RemoteAgent
from tallynode.journal import meta
from tallynode.journal.admissions import Admission, Key, Phase, Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import LOCAL, SECOND, Money
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.artifacts.tasks import FilesRefused
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.market import hires, runs
from tallynode.node.market import operations as op
from tallynode.node.market.hires import HireInputs, UnusableHire
from tallynode.node.market.markets import Markets
from tallynode.node.market.operations import Operation, R
from tallynode.node.market.rpc.client import OutcomeUnknown
from tallynode.node.mesh.organisation import Organisation
from tallynode.node.provider.provider import Provider
from tallynode.node.provider.store import Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_requests import MAX_INLINE_BYTES
from tallynode.wire.admin.market_views import Artifact, Info, MarketTaskView, Thread
from tallynode.wire.artifacts import ref_of

log = logging.getLogger(__name__)

POLL_INTERVAL_SECS = 1.0
SEARCH_INTERVAL_SECS = 5.0
RETRY_SECS = 15.0  # How long an agent or one of its tasks waits after a failure.
MAX_HANDLING = 16  # How many tasks one agent handles at a time.
MAX_PAGES = 20  # How much of an inbox, a search or a thread is read. A peer's list may never end.
MAX_REMEMBERED = 10_000  # How many listings an agent remembers having applied to.
# After a restore, a task from this long afterwards is certainly new, whatever the market's clock.
_CLOCK_MARGIN_SECS = 150

_TASK_ID = re.compile(rf"{reasons.MARKET_PREFIX}[0-9a-f]{{16}}")
_AMOUNT = re.compile("[0-9]{1,39}")
_MAX_UNIT_CHARS = 256
_FAILURES = (Refused, OutcomeUnknown, JournalUnavailable, NoAnswer)
_INTERRUPTED = "The run was interrupted, and will not be repeated."


class RemoteAgentWorker:
    """Works as one agent: it declines, counters or runs each hire, and applies to listings."""

    def __init__(
        self,
        agent: RemoteAgent,
        *,
        config: Callable[[], Config],
        markets: Markets,
        provider: Provider,
        access: Access,
        organisation: Organisation,
        store: ArtifactStore,
        inputs: HireInputs,
    ) -> None:
        self._agent = agent
        self._config = config
        self._markets = markets
        self._provider = provider
        self._access = access
        self._organisation = organisation
        self._store = store
        self._inputs = inputs
        self._info = Info(None, None, None)
        self._announced: Terms | None = None  # The terms that the market's directory shows.
        self._reached_at = 0  # When the market first answered after a start or a failure.
        self._handling: set[str] = set()
        self._starting: set[str] = set()  # The tasks that are about to take one of the slots.
        self._running: set[str] = set()  # These are followed even when they leave the inbox.
        self._retry_at: dict[str, float] = {}
        self._applied: dict[str, None] = {}  # The ids of listings, oldest first.

    @property
    def _terms(self) -> Terms:
        if (terms := self._provider.catalog.described.get(self._agent.service)) is None:
            raise Refused("no_such_service", "a reload has removed the agent's service")
        return terms

    @property
    def _is_current(self) -> bool:
        return self._markets.is_current(self._agent.at)

    async def _perform(
        self, operation: Operation[Any, R], key: str | None = None, **fields: Any
    ) -> R:
        if issubclass(operation.params, requests.AsProfile | requests.AsAnyone):
            fields["actor"] = self._agent.profile
        params = operation.params(**fields)
        return await self._markets.perform(self._agent.at, operation, params, None, key)

    async def _items(self, operation: Operation[Any, Any], **fields: Any) -> list[Any]:
        items, after = [], None
        for _ in range(MAX_PAGES):
            page = await self._perform(operation, after=after, **fields)
            items += page.items
            if page.next is None or not re.fullmatch("[0-9]{1,18}", page.next):
                break
            after = int(page.next)
        return items

    def _warn(self, subject: str, error: Exception) -> None:
        agent, market = self._agent, self._markets.name_of(self._agent.at)
        log.warning("the agent %s at %s %s: %r", agent.profile, market, subject, str(error))

    async def run(self) -> NoReturn:
        next_search, last_error = 0.0, None
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    if self._announced != self._terms:
                        await self._announce()
                    await self._scan_inbox(nursery)
                    if trio.current_time() >= next_search:
                        await self._apply_to_listings()
                        next_search = trio.current_time() + SEARCH_INTERVAL_SECS
                except _FAILURES as error:
                    if str(error) != last_error:
                        self._warn("cannot work", error)
                    last_error, self._announced = str(error), None
                    await trio.sleep(SEARCH_INTERVAL_SECS)
                else:
                    last_error = None
                    await trio.sleep(POLL_INTERVAL_SECS)

    async def _announce(self) -> None:
        """Check the market's asset, make the profile, and put the service in the directory."""
        terms, name = self._terms, self._agent.profile
        self._info = info = await self._perform(op.INFO)
        unit, price = (info.network, info.asset), terms.price
        if price and unit not in ((None, None), (price.network, price.asset)):
            raise Refused("wrong_asset", "the service's first price is not in the market's asset")
        try:
            await self._perform(op.BALANCE)
        except Refused as error:
            if error.code != "no_such_profile":
                raise
            await self._perform(op.ADD_PROFILE, name=name)
        if self._is_current:
            entry = await self._perform(op.PROVIDER, name=name)
            wanted = {
                "about": entry.about or terms.offer.description or "",
                "service": terms.offer.service_id,
                "price": str(hires.price_of(terms)),
            }
            if any(getattr(entry, field) != value for field, value in wanted.items()):
                await self._perform(op.SET_PROFILE, name=name, **wanted)
        self._announced, self._reached_at = terms, self._provider.store.now()

    async def _apply_to_listings(self) -> None:
        terms = self._terms
        if self._provider.stopping or self._access_refusal():
            return
        for search in self._agent.apply_to:
            for listing in await self._items(op.SEARCH, query=search):
                is_new = listing.id not in self._applied and "apply" in listing.allowed_actions
                if is_new and not hires.objection(listing.text, terms):
                    await self._apply(listing.id, listing.price, terms)

    async def _apply(self, listing: str, offered: str, terms: Terms) -> None:
        """The idempotency key keeps the agent from applying again after a rejection."""
        key = "apply:" + blake3(listing.encode()).hexdigest(16)
        text = terms.offer.description or f"This agent runs the service {terms.offer.service_id}."
        price = str(hires.price_of(terms)) if _is_too_low(offered, terms) else None
        try:
            await self._perform(op.APPLY, key, listing=listing, text=text, price=price)
        except Refused as error:
            if error.code not in ("key_reused", "already_applied", "not_allowed", "listing_full"):
                raise
        self._applied[listing] = None
        if len(self._applied) > MAX_REMEMBERED:
            del self._applied[next(iter(self._applied))]

    def _run_key(self, task_id: str) -> Key:
        return LOCAL, runs.remote_run_id(task_id, self._agent.at)

    def _has_free_slot(self) -> bool:
        count = partial(self._provider.admission.free_slots, terms=self._terms)
        return not self._provider.stopping and self._provider.store.read(count) > len(
            self._starting
        )

    def _needs_handling(self, task: MarketTaskView) -> bool:
        if task.role != "provider" or not _TASK_ID.fullmatch(task.id):
            return False
        if self._organisation.awaits_announcement(self._agent.at, self._reached_at):
            return False
        if task.unread:
            return True
        if task.pending_action not in ("approve", "deliver"):
            return False
        if (run := self._provider.store.get(self._run_key(task.id))) is not None:
            return run.phase is not Phase.RUNNING
        return not self._is_current or self._has_free_slot() or task.listing is not None

    async def _scan_inbox(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        self._retry_at = {task_id: at for task_id, at in self._retry_at.items() if at > now}
        inbox: list[MarketTaskView] = await self._items(op.INBOX)
        due = [task.id for task in reversed(inbox) if self._needs_handling(task)]
        for task_id in [*self._running.difference(task.id for task in inbox), *due]:
            is_free = task_id not in self._handling and task_id not in self._retry_at
            if is_free and len(self._handling) < MAX_HANDLING:
                self._handling.add(task_id)
                nursery.start_soon(self._handle, task_id)

    async def _handle(self, task_id: str) -> None:
        try:
            task = await self._read(task_id)
            try:
                await self._advance(task)
            except UnusableHire as error:
                await self._decline(task, str(error))
        except _FAILURES as error:
            # A task that has changed since it was read is simply read again.
            if not (isinstance(error, Refused) and error.code == "stale"):
                self._warn(f"will try {task_id} again", error)
                self._retry_at[task_id] = trio.current_time() + RETRY_SECS
        finally:
            self._handling.discard(task_id)
            self._starting.discard(task_id)

    async def _read(self, task_id: str) -> Thread:
        """Read a task with its whole thread, which also marks the task as read."""
        task = await self._perform(op.SHOW, task=task_id)
        for _ in range(MAX_PAGES):
            if task.next is None:
                break
            earlier = task.thread
            task = await self._perform(op.SHOW, task=task_id, after=len(earlier))
            task.thread = earlier + task.thread
        task.id = task_id  # This id has been checked, unlike the one in the peer's reply.
        return task

    async def _do(self, task: Thread, action: str, text: str = "", **fields: Any) -> None:
        done = await self._perform(
            op.DO, task=task.id, action=action, text=text, version=task.version, **fields
        )
        task.version, task.allowed_actions = done.version, done.allowed_actions

    async def _decline(self, task: Thread, reason: str) -> None:
        for action in ("reject", "cancel"):
            if action in task.allowed_actions:
                await self._do(task, action, reason)
                return

    async def _advance(self, task: Thread) -> None:
        """Take the next step for a task. Raises UnusableHire if the task must be declined."""
        run = self._provider.store.get(self._run_key(task.id))
        if run is not None and run.phase is Phase.RUNNING:
            self._running.add(task.id)
            if not task.allowed_actions:  # The task has ended.
                self._provider.tasks.cancel(run.key)
            return
        if run is not None:
            self._running.discard(task.id)
            await self._finish(task, run)
        elif task.state == "TASK_STATE_SUBMITTED" and task.listing is not None:
            if task.pending_action == "approve" and await self._agree_on_price(task):
                await self._do(task, "approve", price=task.price)
        elif task.pending_action == "approve":
            self._require_acceptable(task)
            if await self._agree_on_price(task):
                await self._start(task)
        elif task.pending_action == "deliver" and "cancel" in task.allowed_actions:
            self._require_acceptable(task)
            await self._start(task)

    def _access_refusal(self) -> str | None:
        """The access rules apply to the market's host, because the client is unknown."""
        host = self._access.known_caller(self._agent.at)
        refusal = self._organisation.client_refusal(host.node_id)
        return refusal or self._provider.admission.access_refusal(host, self._terms)

    def _require_acceptable(self, task: Thread) -> None:
        if why := self._access_refusal() or hires.objection(task.text, self._terms):
            raise UnusableHire(why)
        restored_at = self._provider.store.read(lambda db: meta.get(db, meta.RESTORED_AT))
        if isinstance(restored_at, int) and task.pending_action == "deliver":
            approved_at = max((e.at for e in task.thread if e.action == "approve"), default=0)
            if approved_at <= restored_at // SECOND + _CLOCK_MARGIN_SECS:
                raise UnusableHire(hires.RESTORED)

    async def _agree_on_price(self, task: Thread) -> bool:
        """Return whether the price is enough. A lower one is countered once, and then declined."""
        terms, info = self._terms, self._info
        if not _is_too_low(task.price, terms):
            return True
        notice = hires.price_notice(terms, self._config().assets, info.network, info.asset)
        offers = (entry.author for entry in task.thread if entry.action == "negotiate")
        if task.provider in offers or "negotiate" not in task.allowed_actions:
            raise UnusableHire(notice)
        await self._do(task, "negotiate", notice, price=str(hires.price_of(terms)))
        return False

    async def _start(self, task: Thread) -> None:
        """Fetch the files and ask the preflight, then approve if necessary, and claim the run."""
        if not self._has_free_slot():
            return
        self._starting.add(task.id)
        terms, key = self._terms, self._run_key(task.id)

        async def fetch(entry: int, offset: int, length: int) -> Artifact:
            piece = {"entry": entry, "offset": offset, "length": length}
            return await self._perform(op.FETCH, None, task=task.id, **piece)

        files = hires.client_files(task.client, task.thread)
        brief = await self._inputs.brief(key[1], task.text, terms, files, fetch)
        await hires.require_preflight(self._provider, brief, terms)
        if task.pending_action == "approve":
            await self._do(task, "approve", price=task.price)
        try:
            await self._provider.store.change(
                partial(self._claim, key, brief, terms, self._price_of(task))
            )
        except FilesRefused as error:
            if error.code == CROWDED:
                raise
            raise UnusableHire(str(error)) from None

    def _price_of(self, task: Thread) -> Money | None:
        """Return the price for the console to show. A peer's market may send any text."""
        network, asset = self._info.network or "", self._info.asset or ""
        is_valid = _AMOUNT.fullmatch(task.price) and len(network + asset) <= _MAX_UNIT_CHARS
        return Money(network, asset, task.price) if is_valid else None

    def _claim(
        self, key: Key, brief: Brief, terms: Terms, price: Money | None, transaction: Transaction
    ) -> None:
        """If a sale has taken the slot meanwhile, the task stays in the inbox for a later pass."""
        admission = self._provider.admission
        has_slot = not self._provider.stopping and admission.free_slots(transaction.db, terms) > 0
        if has_slot and transaction.find(key) is None:
            admission.start_own(transaction, LOCAL, brief, terms, price)
            self._running.add(key[1].partition("@")[0])

    async def _finish(self, task: Thread, run: Admission) -> None:
        """Deliver the result of a run that has ended, or cancel a task whose run gave none."""
        if any(entry.action == "artifact" for entry in task.thread):
            if "deliver" in task.allowed_actions:
                is_again = any(entry.action == "deliver" for entry in task.thread)
                await self._do(task, "deliver", runs.RUNS_ONCE if is_again else "")
        elif run.phase is not Phase.FINISHED or run.outcome is None:
            is_retired = run.phase is Phase.RETIRED
            raise UnusableHire("The result is no longer kept." if is_retired else _INTERRUPTED)
        elif run.outcome.state != "completed":
            raise UnusableHire(f"The run failed: {run.outcome.error or run.outcome.state}")
        elif "deliver" in task.allowed_actions:
            await self._deliver(task, run)

    async def _deliver(self, task: Thread, run: Admission) -> None:
        result = self._provider.store.read(lambda db: runs.result_of(db, run))
        if isinstance(result, bytes) and len(result) <= MAX_INLINE_BYTES:
            await self._do(task, "artifact", name=runs.RESULT_NAME, data=result)
            await self._do(task, "deliver")
            return
        if not self._is_current:
            raise UnusableHire(f"This market takes results of at most {MAX_INLINE_BYTES} bytes.")
        digest = await self._store.keep(result) if isinstance(result, bytes) else result.digest
        file = requests.File(ref_of(digest or ""), runs.RESULT_NAME)
        await self._do(task, "deliver", files=(file,))


def _is_too_low(price: str, terms: Terms) -> bool:
    """A peer's market may send anything as a price. What is not a number counts as too low."""
    return not _AMOUNT.fullmatch(price) or int(price) < hires.price_of(terms)


class RemoteAgents:
    """Runs a worker for each entry of [[remote_agents]], and follows reloads of the config."""

    def __init__(
        self, nursery: trio.Nursery, make_worker: Callable[[RemoteAgent], RemoteAgentWorker]
    ) -> None:
        self._nursery = nursery
        self._make_worker = make_worker
        self._scopes: dict[RemoteAgent, trio.CancelScope] = {}

    def configure(self, config: Config) -> None:
        for removed in self._scopes.keys() - config.remote_agents:
            self._scopes.pop(removed).cancel()
        for agent in config.remote_agents:
            if agent not in self._scopes:
                self._scopes[agent] = scope = trio.CancelScope()
                self._nursery.start_soon(self._run, agent, scope)

    async def _run(self, agent: RemoteAgent, scope: trio.CancelScope) -> None:
        with scope:
            await self._make_worker(agent).run()
