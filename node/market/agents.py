"""Provider profiles that a catalog service works for: deciding on hires, and starting runs."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

import trio
from attrs import evolve, frozen

from tallynode.config.errors import ConfigError
from tallynode.config.model import Agent, Config
from tallynode.journal.admissions import Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market import deals, ledger
from tallynode.journal.market.records import Deal, Phase
from tallynode.journal.values import Owner
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.market import rules, runs, tasks, views
from tallynode.node.market.context import Visit
from tallynode.node.market.market import Market
from tallynode.node.market.rules import Move
from tallynode.node.market.selling import MarketSelling
from tallynode.node.provider.provider import Provider
from tallynode.node.provider.store import Transaction
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief

MAX_DECIDING = 16  # For one agent, at once. Each may be a preflight's process.
LOOK_AGAIN_SECS = 5.0  # A slot can come free with no write, when a reservation lapses.
ASK_AGAIN_SECS = 30.0  # After a preflight gave no answer.
_PAGE = 100
_REST_SECS = 0.02
_REST_SECS_PER_TASK = 0.001  # So that a long queue takes a bounded share of the processor.

RESTORED = "The market was restored from a backup, and this may have run since. Hire again."


@frozen
class _Plan:
    step: Literal["decline", "counter", "start"]
    terms: Terms
    reason: str = ""


def _brief(deal: Deal, terms: Terms) -> Brief:
    return Brief(deal.id, deal.text, service=terms.offer.service_id, revision=terms.offer.revision)


def _owner_of(profile: str) -> Owner:
    return Owner("local", profile.encode())


def _price(terms: Terms) -> int:
    return terms.price.units if terms.price else 0


def _is_open(deal: Deal) -> bool:
    """Whether an agent has yet to decide on it. Applying to listings is left to people."""
    if deal.waiting_on != deal.provider or deal.agent not in (None, "countered", "barred"):
        return False
    return deal.listing is None if deal.phase is Phase.SUBMITTED else not deal.has_work


def _plan(deal: Deal, terms: Terms) -> _Plan:
    brief = _brief(deal, terms)
    if deal.agent == "barred":
        return _Plan("decline", terms, RESTORED)
    unreserved = Brief(deal.id.replace(":", "-"), deal.text, (), (), brief.service, brief.revision)
    if why := reasons.out_of_bounds(brief, terms.offer.bounds) or reasons.invalid_brief(unreserved):
        return _Plan("decline", terms, why)
    if deal.phase is Phase.SUBMITTED and int(deal.price) < _price(terms):
        may_counter = deal.agent is None and "negotiate" in rules.allowed(deal, "provider")
        step: Literal["counter", "decline"] = "counter" if may_counter else "decline"
        return _Plan(step, terms, f"This agent's price is {_price(terms)}.")
    return _Plan("start", terms)


class Agents:
    def __init__(
        self,
        market: Market,
        selling: MarketSelling,
        provider: Provider,
        config: Callable[[], Config],
    ) -> None:
        self._market = market
        self._selling = selling
        self._provider = provider
        self._config = config
        self._deciding: dict[str, tuple[str, str]] = {}  # By task: the profile, and the step.
        self._ask_at: dict[str, float] = {}
        market.listeners.append(self._tasks_changed)

    def wake(self) -> None:
        self._selling.wake_agents()

    def check(self, config: Config) -> None:
        """Raises ConfigError: whoever took the name first must not get an agent's pay."""
        for agent in config.market.agents if config.market else ():
            profile = self._provider.store.read(partial(ledger.profile, name=agent.profile))
            if profile is not None and profile.owner != _owner_of(profile.name):
                owner = views.profile(profile).owner
                cause = f"the profile {profile.name!r} belongs to {owner}; use another name"
                raise ConfigError(config.path, "market.agents", cause)

    async def add_profiles(self) -> None:
        def missing(visit: Visit) -> list[str]:
            names = (agent.profile for agent in visit.settings.agents)
            return [name for name in names if ledger.profile(visit.db, name) is None]

        def add(visit: Visit) -> None:
            for name in missing(visit):
                ledger.add_profile(visit.db, name, _owner_of(name))

        if self._market.read(missing):
            await self._market.change(add)

    async def run(self) -> NoReturn:
        async with trio.open_nursery() as nursery:
            while True:
                woken = self._selling.next_wakeup()
                seen = 1
                with suppress(JournalUnavailable):
                    await self.add_profiles()
                    seen = sum([await self._look(nursery, agent) for agent in self._agents()])
                now = trio.current_time()
                self._ask_at = {task: at for task, at in self._ask_at.items() if at > now}
                await trio.sleep(_REST_SECS + seen * _REST_SECS_PER_TASK)
                with trio.move_on_after(LOOK_AGAIN_SECS if seen else math.inf):
                    await woken.wait()

    def _agents(self) -> tuple[Agent, ...]:
        market = self._config().market
        return market.agents if market and not self._provider.stopping else ()

    async def _look(self, nursery: trio.Nursery, agent: Agent) -> int:
        """Go through its tasks, oldest first, past any that must wait. Returns how many."""
        after = seen = 0
        while rows := self._provider.store.read(
            partial(deals.awaiting, name=agent.profile, after=after, limit=_PAGE)
        ):
            after, seen = rows[-1][0], seen + len(rows)
            self._market.read(partial(self._take_up, nursery, agent, rows))
            await trio.lowlevel.checkpoint()
        return seen

    def _take_up(self, nursery: trio.Nursery, agent: Agent, rows: deals.Page, visit: Visit) -> None:
        steps = Counter(step for name, step in self._deciding.values() if name == agent.profile)
        for _, deal in rows:
            if steps.total() >= MAX_DECIDING:
                return
            if deal.id in self._deciding or deal.id in self._ask_at:
                continue
            if plan := self._ready(visit, agent, deal, steps["start"]):
                steps[plan.step] += 1
                self._deciding[deal.id] = agent.profile, plan.step
                nursery.start_soon(self._decide, agent, deal.id, _brief(deal, plan.terms), plan)

    def _ready(self, visit: Visit, agent: Agent, deal: Deal, starting: int = 0) -> _Plan | None:
        """What can be done about this task now."""
        if agent not in self._agents() or not _is_open(deal):
            return None
        if visit.profile(agent.profile).owner != _owner_of(agent.profile):
            return None
        plan = _plan(deal, self._provider.catalog.described[agent.service])
        if plan.step != "start":
            return plan
        if deal.phase is Phase.SUBMITTED and visit.profile(deal.client).available < int(deal.price):
            return None
        return (
            plan if self._provider.admission.free_slots(visit.db, plan.terms) > starting else None
        )

    async def _decide(self, agent: Agent, deal_id: str, brief: Brief, plan: _Plan) -> None:
        try:
            objection = None
            if plan.step == "start":
                objection = await self._provider.admission.preflight(
                    runs.OWNER, brief, plan.terms, None
                )
            await self._provider.store.change(
                partial(self._carry_out, agent, deal_id, plan, objection)
            )
        except (NoAnswer, JournalUnavailable):
            self._ask_at[deal_id] = trio.current_time() + ASK_AGAIN_SECS
        del self._deciding[deal_id]
        self.wake()

    def _carry_out(
        self, agent: Agent, deal_id: str, plan: _Plan, objection: str | None, draft: Transaction
    ) -> None:
        """The approval, its hold and the launch's claim are one write."""
        visit = self._selling.context(draft)
        deal, _ = visit.deal(deal_id, None)
        if self._ready(visit, agent, deal) != plan:
            return
        if objection is not None:
            runs.decline(visit, deal, reasons.shorten(objection) or "The service refuses this.")
        elif plan.step == "decline":
            runs.decline(visit, deal, plan.reason)
        elif plan.step == "counter":
            counter = Move("negotiate", _price(plan.terms))
            tasks.perform(visit, evolve(deal, agent="countered"), "provider", counter, plan.reason)
        else:
            if deal.phase is Phase.SUBMITTED:
                tasks.perform(visit, evolve(deal, agent="started"), "provider", Move("approve"))
            else:
                tasks.remark(visit, deal, deal.provider, "The run has started.", agent="started")
            self._provider.admission.start_own(
                draft, runs.OWNER, _brief(deal, plan.terms), plan.terms
            )

    def _tasks_changed(self, changed: list[Deal]) -> None:
        for deal in changed:
            if deal.agent == "started" and deal.phase in rules.ENDED:
                self._provider.tasks.cancel((runs.OWNER, deal.id))
        self.wake()
