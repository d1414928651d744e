import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.config.errors import ConfigError
from tallynode.config.model import Agent, Audience, MarketSettings
from tallynode.journal import earnings
from tallynode.journal.values import LOCAL, NEVER, Owner
from tallynode.node.executors.launcher import Answer, NoAnswer
from tallynode.node.market import operations as op
from tallynode.node.market import store
from tallynode.node.recovery.audit import audit
from tallynode.node.requester import checks, provider_client
from tallynode.node.requester.refusals import StepError
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.organisation.credentials import Revocations
from tallynode.wire.payments import funding
from tallynode.wire.trust import Trust
from tests.support.memory import open_cluster, run_seeded, service
from tests.support.organisation import MemoryOrganisation

SETTINGS = MarketSettings(network="mock:net", asset="musd", agents=(Agent("bot", "work"),))


async def perform(host, operation, key=None, **fields):
    return await host.node.market.perform(operation, operation.params(**fields), None, key)


async def hire(host, text, price="10"):
    return (await perform(host, op.HIRE, actor="ann", provider="bot", text=text, price=price)).id


async def do(host, task, action, **fields):
    await perform(host, op.DO, actor="ann", task=task, action=action, **fields)


async def actions(host, task, after_secs=1):
    await trio.sleep(after_secs)
    return [entry.action for entry in (await perform(host, op.SHOW, task=task)).thread][1:]


@pytest.fixture
def run_scenario(tmp_path):
    async def main(scenario):
        async with open_cluster(tmp_path) as cluster:
            services = [service("work", 10, max_in_flight=1)]
            host = await cluster.host("m", services, market=SETTINGS).start()
            await perform(host, op.ADD_PROFILE, name="ann")
            await perform(host, op.DEPOSIT, name="ann", amount="100")
            await scenario(host)
            assert host.node.journal.read(audit).problems == []
            assert set(host.runs().values()) <= {1}

    return lambda scenario: run_seeded(lambda: main(scenario), 0)


def test_an_agent_counters_delivers_and_never_runs_again(run_scenario):
    async def scenario(host):
        unfunded, task = await hire(host, "x", "999"), await hire(host, "hello", "1")
        assert await actions(host, task) == ["negotiate"]
        await do(host, task, "approve", price="10")
        assert (await actions(host, task))[-2:] == ["artifact", "deliver"]
        assert (await perform(host, op.FETCH, task=task, entry=5)).data == b"hello"
        await do(host, task, "continue")
        assert (await actions(host, task))[-2:] == ["continue", "deliver"]
        await do(host, task, "accept")
        assert (await perform(host, op.BALANCE, actor="bot")).available == "10"
        assert await actions(host, unfunded) == []

    run_scenario(scenario)


def test_an_agent_obeys_its_services_allow_list_and_min_trust(run_scenario):
    async def scenario(host):
        bob, eve = [await host.cluster.host(name, dials=[host]).start() for name in ("bob", "eve")]
        for name, owner in (("bob", bob.node_id), ("eve", eve.node_id), ("unproved", 7)):
            await perform(host, op.ADD_PROFILE, name=name, owner=str(owner))
            await perform(host, op.DEPOSIT, name=name, amount="100")
        await trio.sleep(5)

        async def is_served(name):
            work = {"provider": "bot", "text": "x", "price": "10"}
            task = await perform(host, op.HIRE, actor=name, **work)
            return await actions(host, task.id) != ["reject"]

        countered = await hire(host, "x", "1")
        assert await actions(host, countered) == ["negotiate"]
        for audience, served in (
            (Audience(frozenset({bob.node_id, 7}), Trust.PROVED), ["bob"]),
            (Audience(None, Trust.SEALED), ["bob", "eve"]),
        ):
            host.configure(services=(service("work", 10, audience=audience),))
            names = ("ann", "bob", "eve", "unproved")
            assert [name for name in names if await is_served(name)] == served
        await do(host, countered, "approve", price="10")
        assert await actions(host, countered) == ["negotiate", "approve", "cancel"]
        assert sum(host.runs().values()) == 3

    run_scenario(scenario)


def test_an_agent_works_only_for_the_members_of_its_organisation(run_scenario):
    async def scenario(host):
        ours, nodes = MemoryOrganisation(), {}
        for name in ("bob", "revoked", "stranger"):
            nodes[name] = node = await host.cluster.host(name, dials=[host]).start()
            await perform(host, op.ADD_PROFILE, name=name, owner=str(node.node_id))
            await perform(host, op.DEPOSIT, name=name, amount="100")
        floors = Revocations({nodes["revoked"].identity.entity_id: 1})
        host.configure(organisation=ours.settings(host.identity, revocations=floors))
        work = {"provider": "bot", "text": "x", "price": "10"}
        hired = [await perform(host, op.HIRE, actor=name, **work) for name in ("ann", *nodes)]
        await trio.sleep(3)  # The members' announcements arrive after their hires.
        for name in ("bob", "revoked"):
            nodes[name].configure(organisation=ours.settings(nodes[name].identity))
        await trio.sleep(20)
        answers = [(await actions(host, task.id))[0] for task in hired]
        assert answers == ["approve", "approve", "reject", "reject"]

    run_scenario(scenario)


def test_failure_refusal_and_cancel_free_the_hold_and_the_slot(run_scenario):
    async def scenario(host):
        slow = await hire(host, "sleep:999")
        rest = [await hire(host, text) for text in ("fail", "fail", "x" * 2000)]
        assert [await actions(host, task) for task in rest] == [[], [], ["reject"]]
        await do(host, slow, "cancel")
        assert [await actions(host, task) for task in rest[:2]] == [["approve", "cancel"]] * 2
        assert (await perform(host, op.BALANCE, actor="ann")).available == "100"

    run_scenario(scenario)


def test_an_interrupted_run_follows_the_operator_and_waits_out_a_pause(run_scenario):
    async def scenario(host):
        task = await hire(host, "sleep:999")
        await trio.sleep(1)
        await host.restart()
        assert await actions(host, task) == ["approve", "message"]
        await do(host, task, "pause")
        await host.node.provider.operator.resolve(
            (LOCAL, task), State("completed", result_ref="found")
        )
        await host.node.provider.operator.forget((LOCAL, task))
        await do(host, task, "resume")
        assert (await actions(host, task))[-3:] == ["resume", "artifact", "deliver"]
        assert (await perform(host, op.FETCH, task=task, entry=7)).data == b"found"

    run_scenario(scenario)


def test_funding_is_credited_once_and_paid_out_once(run_scenario):
    async def scenario(host):
        buyer = await host.cluster.host("b", dials=[host]).start()
        await perform(host, op.ADD_PROFILE, name="bea", owner=str(buyer.node_id))
        await trio.sleep(5)

        async def fund(task_id, name, amount):
            brief = funding.brief(task_id, funding.FundingRequest(name, amount))
            return await buyer.node.requester.buy(host.node_id, brief, wait=True)

        for _ in range(2):
            assert (await fund("a", "bea", "70")).state.state == "completed"
        for name, amount in (("nobody", "1"), ("ann", "1"), ("bea", "5001"), ("bea", "0")):
            assert (await fund("b", name, amount)).phase == "refused"
        with pytest.raises(Refused, match="other work"):
            await fund("a", "bea", "71")
        with pytest.raises(Refused, match="market withdraw"):
            await host.node.provider.operator.refund((Owner.peer(buyer.node_id), "a"))
        for _ in range(2):
            await perform(host, op.WITHDRAW, key="k", actor="bea", amount="30")
        assert [payout.amount for payout in (await perform(host, op.PAYOUTS)).items] == ["30"]
        assert (await perform(host, op.BALANCE, actor="bea")).available == "40"
        assert host.node.journal.read(lambda db: earnings.between(db, 0, NEVER)) == []
        assert not host.runs()

    run_scenario(scenario)


def test_a_reload_brings_agents_and_preflights_and_takes_no_peers_profile(run_scenario):
    async def scenario(host):
        await perform(host, op.ADD_PROFILE, name="taken", owner="7")
        with pytest.raises(ConfigError, match="belongs to 7"):
            host.configure(market=evolve(SETTINGS, agents=(Agent("taken", "work"),)))
        both = evolve(SETTINGS, agents=(*SETTINGS.agents, Agent("new", "work")))
        host.configure(market=both, services=(service("work", 10, preflight=("check",)),))
        host.launcher.answer = NoAnswer("slow")
        task = await hire(host, "x")
        assert (await actions(host, task, 10), len(host.launcher.asked)) == ([], 1)
        host.launcher.answer = Answer(False, "not today")
        assert await actions(host, task, 30) == ["reject"]
        assert (await perform(host, op.SHOW, task=task)).thread[-1].text == "not today"
        assert (await perform(host, op.BALANCE, actor="new")).available == "0"

    run_scenario(scenario)


def test_an_offer_for_another_amount_is_refused(run_scenario):
    async def scenario(host):
        terms = host.node.provider.catalog.resolve(
            funding.brief("t", funding.FundingRequest("ann", "71"))
        )
        checks.require_funding_offer(
            terms.offer, funding.brief("t", funding.FundingRequest("ann", "71"))
        )
        asked = funding.brief("t", funding.FundingRequest("ann", "70"))
        mismatched = replace(terms.offer, revision="70")
        with pytest.raises(StepError):
            checks.require_funding_offer(mismatched, asked)

    run_scenario(scenario)


async def funder(host):
    buyer = await host.cluster.host("b", dials=[host]).start()
    await perform(host, op.ADD_PROFILE, name="bea", owner=str(buyer.node_id))
    await trio.sleep(5)
    return buyer


@pytest.mark.parametrize("victim", ["market", "buyer"])
@pytest.mark.parametrize("in_series", [True, False])
def test_funding_is_credited_once_wherever_a_crash_falls(
    run_scenario, victim, in_series, monkeypatch
):
    if not in_series:  # Only then does time pass between the payment and the submit.
        monkeypatch.setattr(provider_client, "NativeProvider", provider_client.NetProvider)

    async def scenario(host):
        buyer = await funder(host)
        phases = set()
        for number in range(24):  # A millisecond is one trip across this network.
            brief = funding.brief(f"f{number}", funding.FundingRequest("bea", "5"))
            with trio.move_on_after(number * 0.001):
                await buyer.node.requester.buy(host.node_id, brief, wait=True)
            sale = host.node.provider.store.get((Owner.peer(buyer.node_id), brief.task_id))
            phases.add(sale and sale.phase)
            await (host if victim == "market" else buyer).restart()
            order = await buyer.node.requester.buy(host.node_id, brief, wait=True)
            assert order.state.state == "completed"
            assert (await perform(host, op.BALANCE, actor="bea")).available == str(5 * (number + 1))
        assert phases >= {None, "reserved", "finished"} and (in_series or "paid" in phases)

    run_scenario(scenario)


def test_the_operator_can_credit_a_funding_that_was_paid_and_never_claimed(run_scenario):
    async def scenario(host):
        buyer = await funder(host)
        brief = funding.brief("f", funding.FundingRequest("bea", "5"))
        await buyer.node.requester.steps.prepare(host.node_id, brief)
        await buyer.node.requester.steps.purchase((host.node_id, "f"))
        key = Owner.peer(buyer.node_id), "f"
        await host.node.provider.operator.resolve(key, State("completed", result_ref="credited"))
        await buyer.node.requester.steps.submit((host.node_id, "f"))
        assert (await perform(host, op.BALANCE, actor="bea")).available == "5"

    run_scenario(scenario)


def test_a_result_that_comes_during_a_dispute_is_kept_and_settles_nothing(run_scenario):
    async def scenario(host):
        task = await hire(host, "sleep:5")
        await trio.sleep(1)
        await do(host, task, "dispute")
        assert await actions(host, task, 10) == ["approve", "dispute", "artifact"]
        assert (await perform(host, op.BALANCE, actor="ann")).held == "10"

    run_scenario(scenario)


def test_no_account_can_take_an_agents_name_or_one_that_reads_as_a_node_id(run_scenario):
    async def scenario(host):
        await perform(host, op.ADD_PROFILE, name="taken", owner="ann")
        with pytest.raises(ConfigError, match="belongs to ann"):
            host.configure(market=evolve(SETTINGS, agents=(Agent("taken", "work"),)))
        with pytest.raises(Refused, match="not all digits"):
            await perform(host, op.ADD_PROFILE, name="123")

    run_scenario(scenario)


def test_an_applicants_new_price_shows_to_the_client(run_scenario):
    async def scenario(host):
        await perform(host, op.ADD_PROFILE, name="bea")
        listing = await perform(host, op.POST, actor="ann", text="work", price="10")
        task = await perform(host, op.APPLY, actor="bea", listing=listing.id, text="me")
        await perform(host, op.DO, actor="bea", task=task.id, action="negotiate", price="90")
        assert (
            await perform(host, op.SHOW, actor="ann", task=task.id)
        ).display == "New price offered"

    run_scenario(scenario)


def test_past_the_days_quota_open_work_can_still_end(run_scenario, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES_PER_DAY", 10_000)

    async def scenario(host):
        def as_ann(operation, **fields):
            params = operation.params(actor="ann", **fields)
            return host.node.market.perform(operation, params, Owner("local", b"ann"))

        task = await hire(host, "hello")
        await as_ann(op.POST, text="x" * 8000, price="1")
        with pytest.raises(Refused, match="in one day"):
            await as_ann(op.POST, text="x", price="1")
        await trio.sleep(1)
        assert (await as_ann(op.DO, task=task, action="accept")).paid == "10"
        host.clock_offset_ns += 86_400 * 10**9
        await as_ann(op.POST, text="x", price="1")

    run_scenario(scenario)


def test_funding_that_was_paid_for_is_credited_after_the_market_is_taken_out(run_scenario):
    async def scenario(host):
        requester = (await funder(host)).node.requester
        key = host.node_id, "a"
        await requester.prepare(key[0], funding.brief("a", funding.FundingRequest("bea", "70")))
        await requester.purchase(key)

        async def restart_with(market):
            await host.crash()
            host.configure(market=market)
            await host.start()
            await trio.sleep(30)

        await restart_with(None)
        await requester.submit(key)
        await restart_with(SETTINGS)
        assert (await perform(host, op.BALANCE, actor="bea")).available == "70"

    run_scenario(scenario)
