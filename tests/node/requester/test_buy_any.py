"""`buy any` on the mock clock: which provider it picks, when it moves on, and crashes."""

from functools import partial

import pytest
import trio
from attrs import evolve

from tallynode.config.model import Audience, SpendLimit
from tallynode.journal import choices, database
from tallynode.journal.values import Money
from tallynode.node.recovery.audit import audit
from tallynode.node.requester import spend_policy
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments.proof import Proof
from tallynode.wire.rpc.frames import Response
from tests.support.memory import SPEND, service
from tests.support.trading import (
    NO,
    SILENCE,
    ScriptedProvider,
    TradingHost,
    brief,
    paid,
    together,
    trading,
    until,
)

WORK = Brief("t", "hi", service="paid")


async def buyer_and_sellers(nodes, *services, **settings):
    sellers = [await nodes.seller(service) for service in services]
    buyer = await nodes.buyer(*sellers, **settings)
    await trio.sleep(2)
    return buyer, *sellers


def buy_any(buyer, wanted=WORK, **terms):
    return buyer.node.requester.buy_any(wanted, **{"wait": True} | terms)


def ran(*sellers):
    return [sum(seller.runs().values()) for seller in sellers]


def charged(*sellers):
    return [sum(units for _, units in set(seller.settler.charges)) for seller in sellers]


@trading
async def test_the_cheapest_is_bought_once_even_after_a_cheaper_one_appears(nodes):
    buyer, *sellers = await buyer_and_sellers(nodes, paid(30), paid(10), paid(20), service("other"))
    orders = await together(*[partial(buy_any, buyer)] * 3)
    sellers[0].sell(paid(1))
    await buyer.restart()
    orders.append(await buy_any(buyer))

    assert {(order.provider, order.state.result_ref) for order in orders} == {
        (sellers[1].node_id, "hi")
    }
    assert (ran(*sellers), charged(*sellers)) == ([0, 1, 0, 0], [0, 10, 0, 0])
    assert buyer.node.requester.chosen_key("t") == (sellers[1].node_id, "t")
    with pytest.raises(Refused, match="other work"):
        await buy_any(buyer, Brief("t", "ho", service="paid"))


def test_assets_compare_by_the_order_of_the_spend_entries():
    limits = [SpendLimit("n", "b", 9, 9), SpendLimit("n", "a", 9, 9)]
    prices = [None, *(Money("n", *text) for text in ("b2", "b9", "a1", "c1"))]
    ranks = [spend_policy.rank(price, limits) for price in prices]
    assert ranks == sorted(set(ranks))


@trading
async def test_equal_prices_share_the_work(nodes):
    buyer, *sellers = await buyer_and_sellers(nodes, paid(), paid())
    for number in range(12):
        await buy_any(buyer, Brief(f"t{number}", "hi", service="paid"))
    assert sum(ran(*sellers)) == 12 and min(ran(*sellers)) > 0


@trading
async def test_providers_that_are_gone_full_closed_or_unwilling_are_skipped(nodes):
    closed = paid(3, audience=Audience(frozenset()))
    buyer, *sellers = await buyer_and_sellers(
        nodes, paid(1), paid(2, max_in_flight=0), closed, paid(4, preflight=("ask",)), paid(5)
    )
    await sellers[0].crash()
    sellers[3].launcher.answer = NO
    assert (await buy_any(buyer)).state.state == "completed"
    assert (ran(*sellers), charged(*sellers)) == ([0, 0, 0, 0, 1], [0, 0, 0, 0, 5])

    began = trio.current_time()
    await buy_any(buyer, Brief("u", "hi", service="paid"))
    assert trio.current_time() - began < 1  # The silent seller is not waited for again.


@trading
async def test_a_refusal_names_each_reason_and_leaves_the_task_id_free(nodes):
    buyer, dear, capped = await buyer_and_sellers(nodes, paid(5001), paid(6000))
    with pytest.raises(Refused, match=r"(?s)(?=.*max_per_task)(?=.*cap of 5500)") as refusal:
        await buy_any(buyer, max_price="5500")
    assert refusal.value.code == "no_provider"
    with pytest.raises(Refused, match="no node on the mesh offers 'absent'"):
        await buy_any(buyer, Brief("t", "hi", service="absent"))
    with pytest.raises(Refused, match="no provider has been chosen"):
        buyer.node.requester.chosen_key("t")
    assert (dear.tasks(), capped.tasks()) == ([], [])
    capped.sell(paid(20))
    await trio.sleep(15)
    assert (await buy_any(buyer)).provider == capped.node_id


@trading
async def test_buy_any_waits_for_a_slot_when_all_providers_are_busy(nodes):
    buyer, seller = await buyer_and_sellers(nodes, paid(max_in_flight=1))
    await buyer.buy(seller, "paid", "sleep:10", "first", wait=False)
    assert (await buy_any(buyer)).state.state == "completed"


@trading
async def test_an_announced_price_is_not_taken_on_trust(nodes):
    buyer, misleading, honest = await buyer_and_sellers(nodes, paid(1), paid(20))
    misleading.node.mesh.set_metadata = lambda metadata: []
    misleading.sell(paid(4000))
    assert (await buy_any(buyer)).provider == honest.node_id


@trading
async def test_a_described_price_is_not_taken_on_trust(nodes):
    buyer, misleading, honest = await buyer_and_sellers(nodes, paid(1), paid(20))
    describe = buyer.node.requester.finder.offer

    async def then_switch(*arguments):
        offer = await describe(*arguments)
        misleading.sell(paid(4000))
        return offer

    buyer.node.requester.finder.offer = then_switch
    assert (await buy_any(buyer)).provider == honest.node_id
    await until(lambda: not misleading.tasks())  # Its slot is given back.
    assert charged(misleading, honest) == [0, 20]


@trading
async def test_an_abandoned_order_cannot_be_continued(nodes):
    buyer, first, second = await buyer_and_sellers(nodes, paid(10), paid(20))
    assert (await buyer.node.requester.prepare_any(WORK)).provider == first.node_id
    await first.crash()
    assert (await buy_any(buyer)).provider == second.node_id
    await first.start()

    for step in ("purchase", "submit", "status"):
        await buyer.step(step, first)
    await buyer.prepare(first)
    assert (await buyer.buy(first, "paid", "hi")).state.state == "cancelled"
    await buyer.restart()
    assert (await buy_any(buyer)).provider == second.node_id
    assert (ran(first, second), charged(first, second), buyer.spent()) == ([0, 1], [0, 20], 20)


@trading
async def test_a_provider_that_has_gone_is_sent_no_money(nodes):
    buyer, only = await buyer_and_sellers(nodes, paid())
    await buyer.node.requester.prepare_any(WORK)
    await only.crash()
    with pytest.raises(Refused, match="no answer"):
        await buy_any(buyer)
    assert (buyer.order(only).phase, buyer.spent()) == ("prepared", 0)


@pytest.mark.parametrize(
    ("step", "answer"), [("pay", SILENCE), ("pay", Response(0x8001, b"no")), ("submit", SILENCE)]
)
@trading
async def test_the_provider_is_kept_once_a_payment_may_have_left(nodes, step, answer):
    cheap, other = await nodes.start(ScriptedProvider), await nodes.seller(paid(100))
    buyer = await nodes.buyer(cheap, other)
    cheap.script[step] = answer
    for _ in range(2):
        assert (await buy_any(buyer)).provider == cheap.node_id
    assert cheap.distinct("pay") == 1 and other.tasks() == []


@trading
async def test_the_provider_is_kept_once_free_work_may_have_started(nodes):
    buyer, free, other = await buyer_and_sellers(nodes, paid(None), paid(1))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(buy_any, buyer)
        while not free.runs():  # noqa: ASYNC110 - on the mock clock.
            await trio.sleep(0.0001)
        await free.crash()
        await buyer.restart()
        nursery.cancel_scope.cancel()
    assert not buyer.order(free).accepted  # The buyer cannot know that it ran.
    assert (await buy_any(buyer)).provider == free.node_id
    assert other.tasks() == []


@trading
async def test_a_provider_that_says_it_has_run_the_task_is_kept(nodes):
    """A provider says this to a buyer whose journal has been restored from an earlier backup."""
    buyer, first, other = await buyer_and_sellers(nodes, paid(None), paid(1))
    await buyer.node.requester.providers.get(first.node_id).submit(
        brief(), Proof(None, None), durable=True
    )
    for _ in range(2):
        order = await buy_any(buyer)
        assert (order.provider, order.refusal.reason) == (first.node_id, "existing")
    assert ran(first, other) == [1, 0]


@trading
async def test_an_order_placed_by_name_is_resumed_and_a_cancelled_one_stays_so(nodes):
    buyer, cheap, dear = await buyer_and_sellers(nodes, paid(10), paid(20))
    await buyer.buy(dear, "paid", "hi")
    assert (await buy_any(buyer)).provider == dear.node_id

    await buyer.node.requester.prepare_any(other := Brief("u", "hi", service="paid"))
    await buyer.node.requester.steps.cancel(buyer.node.requester.chosen_key("u"))
    assert (await buy_any(buyer, other)).state.state == "cancelled"
    assert ran(cheap, dear) == [0, 1]


@trading
async def test_an_order_that_waits_for_approval_stays_with_its_provider(nodes):
    limit = evolve(SPEND, approve_above=5)
    buyer, cheap, dear = await buyer_and_sellers(nodes, paid(10), paid(20), spend=(limit,))
    assert (await buy_any(buyer)).phase == "awaiting_approval"
    await cheap.crash()
    order = await buy_any(buyer)
    assert (order.provider, order.phase, dear.tasks()) == (cheap.node_id, "awaiting_approval", [])


@trading
async def test_a_limit_for_each_provider_sends_the_rest_elsewhere(nodes):
    limit = evolve(SPEND, max_per_provider_per_day=25)
    buyer, *sellers = await buyer_and_sellers(nodes, paid(10), paid(20), spend=(limit,))
    for task_id in "abc":
        await buy_any(buyer, Brief(task_id, "hi", service="paid"))
    assert charged(*sellers) == [20, 20]


@trading
async def test_verify_finds_a_live_order_that_was_left(nodes):
    buyer, _ = await buyer_and_sellers(nodes, paid())
    await buyer.node.requester.prepare_any(WORK)
    await buyer.node.journal.write(lambda db: choices.abandon(db, "t"))
    assert "is not withdrawn" in buyer.node.journal.read(audit).problems[0]
    await buyer.crash()


class CrashingHost(TradingHost):
    """Crashes just before or just after a sync, when `syncs_until_crash` reaches zero."""

    syncs_until_crash = None

    async def run_blocking(self, call):
        await self._count_down()
        result = await super().run_blocking(call)
        await self._count_down()
        return result

    async def _count_down(self):
        if self.syncs_until_crash is not None:
            self.syncs_until_crash -= 1
            if self.syncs_until_crash == 0:
                self._life.cancel()
                await trio.lowlevel.checkpoint()


@pytest.mark.parametrize("prices", [(10, 20, 30), (10, None, 30)], ids=["paid", "free"])
@trading
async def test_a_crash_at_any_sync_of_a_move_buys_once(nodes, prices):
    """The first choice is away, and is back as the cheapest of all when the buyer tries again."""
    sellers = first, second, _ = [await nodes.seller(paid(price)) for price in prices]
    buyer = await nodes.start(CrashingHost, dials=sellers)
    winners = set()
    for syncs_until_crash in range(1, 100):
        work = Brief(f"t{syncs_until_crash}", "hi", service="paid")
        second.sell(paid(25))
        await trio.sleep(15)
        assert (await buyer.node.requester.prepare_any(work)).provider == first.node_id
        second.sell(paid(prices[1]))
        await first.crash()
        await trio.sleep(11)
        buyer.syncs_until_crash = syncs_until_crash
        buyer.node.nursery.start_soon(buy_any, buyer, work)
        await trio.sleep(15)
        survived, buyer.syncs_until_crash = buyer.node is not None, None
        await first.start()
        await buyer.restart()
        orders = await together(*[partial(buy_any, buyer, work)] * 2)
        await trio.sleep(5)

        (winner,) = (seller for seller in sellers if seller.runs()[work.task_id])
        winners.add(winner)
        assert {(order.provider, order.state.state) for order in orders} == {
            (winner.node_id, "completed")
        }
        assert sum(ran(*sellers)) == syncs_until_crash
        paid_for = ran(first)[0] * prices[0], ran(second)[0] * (prices[1] or 0), 0
        assert (tuple(charged(*sellers)), buyer.spent()) == (paid_for, sum(paid_for))
        if survived:
            break
    assert survived and syncs_until_crash > 8 and winners == {first, second}


@trading
async def test_a_choice_that_is_only_journalled_is_resumed_though_another_is_now_cheaper(nodes):
    first, second = await nodes.seller(paid(10)), await nodes.seller(paid(20))
    buyer = await nodes.start(CrashingHost, dials=[first, second])
    await trio.sleep(2)
    buyer.syncs_until_crash = 2
    buyer.node.nursery.start_soon(buy_any, buyer)
    await until(lambda: buyer.node is None)
    assert first.tasks() == []  # The choice is on disk before the provider hears of it.
    second.sell(paid(1))
    await buyer.start()
    assert buyer.node.requester.chosen_key("t") == (first.node_id, "t")
    assert (await buy_any(buyer)).provider == first.node_id


@pytest.mark.parametrize(("paid_only", "reason"), [(False, "existing"), (True, "already_paid")])
@trading
async def test_a_new_journal_keeps_the_provider_that_the_old_journal_had_paid(
    nodes, paid_only, reason
):
    buyer, first, other = await buyer_and_sellers(nodes, paid(10), paid(20))
    await (buyer.pay_for(first) if paid_only else buy_any(buyer))
    await buyer.crash()
    for file in buyer.directory.glob("journal.db*"):
        file.unlink()
    database.create(buyer.directory / "journal.db")
    await buyer.start()
    order = await buy_any(buyer)
    assert (order.provider, order.refusal.reason) == (first.node_id, reason)
    assert "made anew" in order.refusal.message

    await first.crash()
    await buyer.restart()
    with pytest.raises(Refused, match="no other provider is tried"):
        await buy_any(buyer)
    assert charged(first, other) == [10, 0]


@trading
async def test_an_order_placed_by_name_counts_though_its_provider_is_no_longer_listed(nodes):
    buyer, *sellers = await buyer_and_sellers(nodes, paid(10), paid(20), paid(30))
    quoted, gone, _ = sorted(sellers, key=lambda seller: seller.node_id)
    await buyer.prepare(quoted)
    await buyer.buy(gone, "paid", "hi")
    await gone.crash()
    await trio.sleep(400)
    assert (await buy_any(buyer)).provider == gone.node_id
    assert sum(ran(*sellers)) == 1
