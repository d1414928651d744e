"""Simulated tasks that ask their buyers questions or buy from others, and the checks on both."""

import trio
from attrs import evolve

from tallynode.config.model import MayBuy
from tallynode.node.requester.lifecycle import open_question
from tallynode.wire.a2a.documents import Brief
from tests.sim.work import prompt_for

SHARE_OF_PURCHASES = 0.3
BUDGET = 2500  # This pays for two purchases, and a task tries three.
# Only a cancel ends a purchase of this length before the final checks give up.
_ENDLESS_SECS = 400
_LONGEST_QUESTION_SECS = 3


def with_may_buy(config):
    limit = config.spend[0]
    may_buy = MayBuy(("paid",), limit.network, limit.asset, str(BUDGET), str(2 * BUDGET))
    services = tuple(evolve(service, may_buy=may_buy) for service in config.services)
    return evolve(config, services=services)


def sellers_that_can_call(sim):
    return [host for host in sim.hosts.values() if host.config.services[1].argv[-1] == "threaded"]


async def buy_task_with_calls(sim, seller, task_id):
    """Buy a task that asks or buys, and then perhaps reply or cancel."""
    rng, key = sim.rng, (seller.node_id, task_id)
    buyer = rng.choice([host for host in sim.hosts.values() if host is not seller])
    ending = rng.choice(("completed", "completed", "failed", "lost"))
    prompt = prompt_for(buyer, ending, rng.choice((0.2, 0.8)), nonce=rng.choice(("asks", "buys")))
    trade, brief = (
        sim.checker.trade(seller.name, buyer.name, task_id),
        Brief(task_id, prompt, service="paid"),
    )

    def buy(node):
        return node.requester.buy(key[0], brief, wait=prompt.endswith("asks"), until_question=True)

    async def reply(node):
        trade.replies.add(text := f"reply {rng.randrange(1000)}")
        await node.requester.reply(key, text)

    order = await buyer.do(f"buy: {trade}", buy)
    await trio.sleep(rng.choice((0, 0.3, 0.9)))
    if rng.random() < 0.2:
        await buyer.do(f"cancel: {trade}", lambda node: node.requester.steps.cancel(key))
    elif order and open_question(order) and rng.random() < 0.6:
        async with trio.open_nursery() as nursery:
            for _ in range(rng.choice((1, 2))):
                nursery.start_soon(buyer.do, f"reply: {trade}", reply)


async def make_calls(host, attempt, write):
    """Do a worker's calls. `write` sends one line. A question is awaited, and a purchase is not."""
    sim, job = host.sim, attempt.job
    trade = sim.checker.trade_of(host, job)
    if job.prompt.endswith("asks") and job.timeout_secs <= _LONGEST_QUESTION_SECS:
        trade.unanswered_at = trio.current_time() + job.timeout_secs
        sim.note(host, "question", "asked", trade)
        write(ask="Which?")
        await attempt.has_news.wait()
    elif job.prompt.endswith("buys"):
        others = [other for other in sim.hosts.values() if other is not host]
        for call, seconds in enumerate((0.02, _ENDLESS_SECS, 0.02), 1):
            wanted = prompt_for(host, seconds=seconds)
            write(
                call=call,
                buy={"peer": sim.rng.choice(others).name, "service": "paid", "input": wanted},
            )


def reply_received(host, attempt, line):
    sim = host.sim
    trade = sim.checker.trade_of(host, attempt.job)
    if line["call"]:
        outcome = "over budget" if "budget" in line.get("error", "") else "answered"
        sim.note(host, "task purchase", outcome, trade)
        return
    sim.note(host, "question", "answered" if "result" in line else "refused", trade)
    sim.checker.require(not attempt.has_news.is_set(), "Once", trade, "a second reply came")
    is_genuine = "error" in line or line["result"] in trade.replies
    sim.checker.require(is_genuine, "Owned", trade, "a reply is not its buyer's")
    trade.unanswered_at = None
    attempt.has_news.set()


def check_purchase(sim, trade):
    """Call this when a trade is charged. Its task id says whether a task has bought it."""
    if not trade.task_id.startswith("for-task:"):
        return
    sim.note(sim.hosts[trade.buyer], "task purchase", "paid", trade)
    prefix = trade.task_id.rpartition(":")[0]
    siblings = [
        other
        for other in sim.checker.trades.values()
        if other.task_id.startswith(prefix)
        and other.charge
        and sim.checker.sale(other).money in ("settling", "settled")
    ]
    spent = sum(sim.ledger.charged[other.charge] for other in siblings)
    sim.checker.require(spent <= BUDGET, "Budget", trade, f"its task has spent {spent}")
