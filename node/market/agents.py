"""Agents, which are provider profiles whose work is done by one of this node's services.

An agent declines a hire that its service cannot take or is not open to, and answers too low a price
with its own price once. Otherwise it approves the hire as soon as the service has a free slot and
the client has the money, and starts a run. `runs` handles everything after that.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

import trio
from attrs import evolve, frozen
from msgspec.structs import replace

from tallynode.config.errors import ConfigError
from tallynode.config.model import Agent, Config
from tallynode.journal.admissions import Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market import directory, ledger, tasks
from tallynode.journal.market.directory import DirectoryEntry
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.journal.values import LOCAL, Owner
from tallynode.node.access.guard import Access
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.tasks import FilesRefused
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.market import actions, hires, rules, runs, views
from tallynode.node.market.context import MarketContext
from tallynode.node.market.hires import HireInputs, UnusableHire
from tallynode.node.market.operations import FETCH
from tallynode.node.market.rules import Action
from tallynode.node.market.selling import MarketSelling
from tallynode.node.market.store import MarketStore
from tallynode.node.mesh.organisation import Organisation
from tallynode.node.provider.provider import Provider
from tallynode.node.provider.store import Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_views import Artifact

# How many hires one agent decides at a time. Each decision may run a preflight process.
MAX_DECIDING = 16
# Waiting hires are polled, because a reservation that expires frees a slot without any write.
POLL_INTERVAL_SECS = 5.0
RETRY_SECS = 30.0  # How long a hire waits after its preflight gave no answer, or its files no room.
_PAGE_SIZE = 100
# The pause after each pass grows with the inbox, so that a long inbox cannot use all the CPU.
_PAUSE_SECS = 0.02
_PAUSE_SECS_PER_TASK = 0.001


@frozen
class _Plan:
    """What an agent will do about one hire."""

    step: Literal["decline", "counter", "start"]
    terms: Terms
    reason: str = ""


def _owner_of(profile: str) -> Owner:
    return Owner("local", profile.encode())


def _needs_decision(task: MarketTask) -> bool:
    """Return whether the task waits for an agent's decision. Agents do not apply to listings."""
    if task.waiting_on != task.provider or task.agent not in (None, "countered", "barred"):
        return False
    return task.listing is None if task.phase is MarketPhase.SUBMITTED else not task.has_work


def _plan(task: MarketTask, terms: Terms, price_notice: str) -> _Plan:
    if task.agent == "barred":
        return _Plan("decline", terms, hires.RESTORED)
    if why := hires.objection(task.text, terms):
        return _Plan("decline", terms, why)
    if task.phase is MarketPhase.SUBMITTED and int(task.price) < hires.price_of(terms):
        may_counter = task.agent is None and "negotiate" in rules.allowed(task, "provider")
        return _Plan("counter" if may_counter else "decline", terms, price_notice)
    return _Plan("start", terms)


def check_profiles(context: MarketContext, config: Config) -> None:
    """Raise ConfigError if somebody else owns an agent's profile, and so would get its pay."""
    for agent in config.market.agents if config.market else ():
        profile = ledger.profile(context.db, agent.profile)
        if profile is not None and profile.owner != _owner_of(profile.name):
            owner = views.profile(profile).owner
            cause = f"the profile {profile.name!r} belongs to {owner}; use another name"
            raise ConfigError(config.path, "market.agents", cause)


def _outdated_entries(context: MarketContext, config: Config) -> list[DirectoryEntry]:
    """Return the directory entries that the configured agents need, and that are not stored."""
    wanted = {
        entry.name: evolve(entry, service=None, price=None)
        for entry in directory.local_agents(context.db)
    }
    for agent in context.settings.agents:
        # The last revision of a service is the one that is on offer.
        *_, service = (sold for sold in config.services if sold.id == agent.service)
        entry = directory.get(context.db, agent.profile)
        wanted[agent.profile] = evolve(
            entry,
            about=entry.about or service.description or "",
            service=service.id,
            price=str(service.price.amount if service.price else 0),
        )
    return [entry for entry in wanted.values() if entry != directory.get(context.db, entry.name)]


async def update_profiles(store: MarketStore, config: Config) -> None:
    """Give each configured agent a profile, and keep its service and price in the directory."""

    def update(context: MarketContext) -> None:
        for entry in _outdated_entries(context, config):
            if ledger.profile(context.db, entry.name) is None:
                ledger.add_profile(context.db, entry.name, _owner_of(entry.name))
            directory.save(context.db, entry)

    if store.read(lambda context: _outdated_entries(context, config)):
        await store.change(update)


class Agents:
    """Goes through the inbox of each agent, and declines, counters or starts each hire."""

    def __init__(
        self,
        store: MarketStore,
        selling: MarketSelling,
        provider: Provider,
        access: Access,
        organisation: Organisation,
        inputs: HireInputs,
        config: Callable[[], Config],
    ) -> None:
        self._store = store
        self._selling = selling
        self._provider = provider
        self._access = access
        self._organisation = organisation
        self._started_at = provider.store.now()
        self._inputs = inputs
        self._config = config
        # The profile and the planned step of each task that is being decided, by task id.
        self._deciding: dict[str, tuple[str, str]] = {}
        self._retry_at: dict[str, float] = {}

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                woken = self._selling.next_wakeup()
                waiting = 1
                with suppress(JournalUnavailable):
                    await update_profiles(self._store, self._config())
                    waiting = sum(
                        [await self._scan_inbox(nursery, agent) for agent in self._agents()]
                    )
                now = trio.current_time()
                self._retry_at = {task_id: at for task_id, at in self._retry_at.items() if at > now}
                await trio.sleep(_PAUSE_SECS + waiting * _PAUSE_SECS_PER_TASK)
                with trio.move_on_after(POLL_INTERVAL_SECS if waiting else math.inf):
                    await woken.wait()

    def _agents(self) -> tuple[Agent, ...]:
        market = self._config().market
        return market.agents if market and not self._provider.stopping else ()

    async def _scan_inbox(self, nursery: trio.Nursery, agent: Agent) -> int:
        """Go through an agent's inbox, oldest first, and return the number of tasks in it."""
        after = waiting = 0
        while rows := self._provider.store.read(
            partial(tasks.waiting_oldest_first, name=agent.profile, after=after, limit=_PAGE_SIZE)
        ):
            after, waiting = rows[-1][0], waiting + len(rows)
            self._store.read(partial(self._start_decisions, nursery, agent, rows))
            await trio.lowlevel.checkpoint()
        return waiting

    def _start_decisions(
        self, nursery: trio.Nursery, agent: Agent, rows: tasks.Page, context: MarketContext
    ) -> None:
        steps = Counter(step for name, step in self._deciding.values() if name == agent.profile)
        for _, task in rows:
            if steps.total() >= MAX_DECIDING:
                return
            if task.id in self._deciding or task.id in self._retry_at:
                continue
            if plan := self._current_plan(context, agent, task, steps["start"]):
                steps[plan.step] += 1
                self._deciding[task.id] = agent.profile, plan.step
                nursery.start_soon(self._decide, agent, task, plan)

    def _current_plan(
        self, context: MarketContext, agent: Agent, task: MarketTask, starting: int = 0
    ) -> _Plan | None:
        """Return what the agent can do about this task now, or None if the task must wait.

        `starting` is the number of runs that are about to start, each of which needs a slot.
        """
        if agent not in self._agents() or not _needs_decision(task):
            return None
        if context.profile(agent.profile).owner != _owner_of(agent.profile):
            return None
        client, terms = (
            context.profile(task.client),
            self._provider.catalog.described[agent.service],
        )
        node_id = int.from_bytes(client.owner.id, "big") if client.owner.kind == "peer" else None
        waits_since = max(task.updated_at, self._started_at)
        if node_id is not None and self._organisation.awaits_announcement(node_id, waits_since):
            return None
        if why := self._access_refusal(node_id, terms):
            return _Plan("decline", terms, why)
        unit = context.settings.network, context.settings.asset
        plan = _plan(task, terms, hires.price_notice(terms, self._config().assets, *unit))
        if plan.step != "start":
            return plan
        if context.shortfall(task):
            return None
        free_slots = self._provider.admission.free_slots(context.db, plan.terms)
        return plan if free_slots > starting else None

    def _access_refusal(self, node_id: int | None, terms: Terms) -> str | None:
        """Apply the access rules to the client's node, which is None for a local account.

        A local account is on no allow list. The operator made that account, so it is a member.
        """
        if node_id is None:
            return self._provider.admission.access_refusal(None, terms)
        caller = self._access.known_caller(node_id)
        refusal = self._organisation.client_refusal(node_id)
        return refusal or self._provider.admission.access_refusal(caller, terms)

    async def _decide(self, agent: Agent, task: MarketTask, plan: _Plan) -> None:
        try:
            try:
                brief = await self._prepare(task, plan.terms) if plan.step == "start" else None
                await self._provider.store.change(
                    partial(self._carry_out, agent, task.id, plan, brief, None)
                )
            except (UnusableHire, FilesRefused) as error:
                if isinstance(error, FilesRefused) and error.code == CROWDED:
                    raise
                await self._provider.store.change(
                    partial(self._carry_out, agent, task.id, plan, None, str(error))
                )
        except (NoAnswer, JournalUnavailable, Refused):
            self._retry_at[task.id] = trio.current_time() + RETRY_SECS
        del self._deciding[task.id]
        self._selling.wake_agents()

    async def _prepare(self, task: MarketTask, terms: Terms) -> Brief:
        """Store the client's files as the run's inputs, and ask the service's preflight."""

        async def fetch(entry: int, offset: int, length: int) -> Artifact:
            piece = requests.Fetch(task=task.id, entry=entry, offset=offset, length=length)
            return await self._store.perform(FETCH, piece, None)

        thread = self._store.read(
            lambda context: tasks.thread(context.db, task.id, 0, task.version)
        )
        files = hires.client_files(task.client, (views.thread_entry(task, each) for each in thread))
        brief = await self._inputs.brief(task.id, task.text, terms, files, fetch)
        await hires.require_preflight(self._provider, brief, terms)
        return brief

    def _carry_out(
        self,
        agent: Agent,
        task_id: str,
        plan: _Plan,
        brief: Brief | None,
        refusal: str | None,
        transaction: Transaction,
    ) -> None:
        """Carry out a plan that still holds. An approval, its hold and its claim are one write."""
        context = self._selling.context(transaction)
        task, _ = context.task(task_id, None)
        if self._current_plan(context, agent, task) != plan:
            return
        if plan.step == "counter":
            counter = Action("negotiate", hires.price_of(plan.terms))
            actions.perform(
                context, replace(task, agent="countered"), "provider", counter, plan.reason
            )
        elif brief is None:
            runs.decline(context, task, refusal or plan.reason)
        else:
            if task.phase is MarketPhase.SUBMITTED:
                actions.perform(
                    context, replace(task, agent="started"), "provider", Action("approve")
                )
            else:
                actions.add_agent_entry(context, task, "The run has started.", agent="started")
            self._provider.admission.start_own(transaction, LOCAL, brief, plan.terms)

    def tasks_changed(self, changed: list[MarketTask]) -> None:
        """Cancel the runs of the tasks that have ended, and go through the inboxes again."""
        for task in changed:
            if task.agent == "started" and task.phase in rules.ENDED:
                self._provider.tasks.cancel((LOCAL, task.id))
        self._selling.wake_agents()
