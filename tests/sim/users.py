"""Buyers and operators. They use the commands that real ones have, and operators never lie."""

import trio

from tallynode.journal.values import Owner
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief, State
from tallynode.wire.payments.proof import Proof
from tests.sim import faults, task_calls
from tests.sim.buy_any import buy_from_any
from tests.sim.work import RESULT_BYTES, Work, prompt_for

SHARE_OF_DISTURBED = 0.15  # Of purchases, those that `buy_while_disturbed` makes.
_ENDINGS = ("completed",) * 5 + ("failed", "lost", "not_started")
_TASK_IDS = ("t0", "t1", "t2", "t3")  # Few, so that different buyers choose the same ones.
_ACTS = ("refund", "refund", "resolve", "forget")
_DISTURBANCES = (
    *(faults.stop, faults.reload) * 2,
    *(faults.kill_worker, faults.crash, faults.jump_all_clocks),
)
# `operator` and `restart` happen at the seller.
_SCRIPTS = (
    *["buy"] * 6,
    "buy buy",
    "buy&buy&buy",
    "buy&cancel",
    "buy&cancel buy",
    "buy&purchase&submit&status",
    "buy resubmit other",
    "start cancel status",
    "prepare",
    "prepare cancel buy",
    "prepare buy",
    "prepare unpaid purchase submit",
    "prepare purchase&unpaid unpaid",
    "prepare purchase",
    "prepare purchase status buy",
    "prepare purchase unpaid cancel submit",
    "prepare purchase submit",
    "prepare purchase operator submit",
    "prepare purchase operator&submit buy",
    "prepare purchase restart status submit",
    "buy&operator operator prepare resubmit",
    "prepare purchase submit resubmit",
    "prepare purchase&purchase submit&submit",
    "prepare purchase&cancel prepare purchase submit",
)


async def buy_task(sim, buyer, seller, task_id):
    """One script: steps one after another, or at once where `&` joins them."""
    rng = sim.rng
    seconds = rng.choice((0.001, 0.001, 0.001, 0.02, 0.02, 0.2, 1.5, 1.5, 4))
    result_bytes = rng.choice((0, 0, *RESULT_BYTES))
    prompt = prompt_for(buyer, rng.choice(_ENDINGS), seconds, result_bytes, rng.randrange(1000))
    brief = Brief(task_id, prompt, service=rng.choice(("paid", "paid", "paid", "free")))
    key = seller.node_id, task_id
    trade = sim.checker.trade(seller.name, buyer.name, task_id)

    async def submit_raw(node, proved):
        """As a requester that keeps no record of what it has submitted."""
        order = node.requester.orders.require(key)
        proof, trade.submitted_raw = Proof(None, None), True
        if proved and order.quoted:
            tool = f"net.a2a.task/{order.brief.service}"
            proof = Proof.sign(buyer.config.identity, order.quoted.quote_id, tool)
        await node.requester.providers.get(key[0]).submit(order.brief, proof, durable=True)

    cap = rng.choice((None,) * 5 + ("1050",))
    other = Brief(task_id, prompt + "0", service=brief.service)
    steps = {
        "buy": lambda node: node.requester.buy(key[0], brief, wait=True, max_price=cap),
        "start": lambda node: node.requester.buy(key[0], brief, wait=False),
        "other": lambda node: node.requester.buy(key[0], other, wait=False),
        "prepare": lambda node: node.requester.steps.prepare(key[0], brief),
        "purchase": lambda node: node.requester.steps.purchase(key),
        "submit": lambda node: node.requester.steps.submit(key),
        "status": lambda node: node.requester.steps.status(key),
        "cancel": lambda node: node.requester.steps.cancel(key),
        "resubmit": lambda node: submit_raw(node, True),
        "unpaid": lambda node: submit_raw(node, rng.random() < 0.7),
    }

    async def take(step):
        await trio.sleep(rng.choice((0, 0, 0.005, 0.03)))
        trade.by_hand |= step == "prepare"
        if step == "operator":
            await act_on_sale(sim, trade, rng.choice(_ACTS))
        elif step == "restart":
            if sim.faults_enabled:
                seller.crash("at any moment")
        elif (order := await buyer.do(f"{step}: {trade}", steps[step])) and step == "buy":
            sim.checker.bought(buyer, trade, order)

    for stage in rng.choice(_SCRIPTS).split():
        async with trio.open_nursery() as nursery:
            for step in stage.split("&"):
                nursery.start_soon(take, step)
        if sim.faults_enabled:
            await trio.sleep(rng.choice((0, 0, 0.05, 0.5, 2)))


async def buy_while_disturbed(sim, buyer, seller):
    """Buy two long tasks, disturb their seller while they run or wait, and then buy a third."""
    rng = sim.rng
    # Each task ends in time, but two of them together take longer than a short timeout.
    seconds = 0.7 * min(3, sim.checker.limits(seller, "paid").timeout_secs)

    async def buy(task_id):
        prompt = prompt_for(buyer, "completed", seconds, rng.choice(RESULT_BYTES))
        brief = Brief(task_id, prompt, service="paid")
        trade = sim.checker.trade(seller.name, buyer.name, task_id)
        await buyer.do(
            f"buy: {trade}", lambda node: node.requester.buy(seller.node_id, brief, wait=True)
        )

    async with trio.open_nursery() as nursery:
        *together, afterwards = rng.sample(_TASK_IDS, 3)
        for task_id in together:
            nursery.start_soon(buy, task_id)
        await trio.sleep(rng.uniform(0, 1))
        if sim.faults_enabled:
            await rng.choice(_DISTURBANCES)(sim, seller)
            await buy(afterwards)


async def probe_others_task(sim, host, seller):
    """Look up and cancel a task id that someone else may be using."""
    task_id = sim.rng.choice([task_id for _, task_id in seller.rows.sales] or _TASK_IDS)
    what = f"{task_id} at {seller.name}"
    await host.do(
        f"raw status: {what}",
        lambda node: node.requester.providers.get(seller.node_id).status(task_id),
    )
    await host.do(
        f"raw cancel: {what}",
        lambda node: node.requester.providers.get(seller.node_id).cancel(task_id),
    )


def choose_purchase(sim):
    """Return the function and the arguments of one buyer's next action."""
    hosts = list(sim.hosts.values())
    seller = sim.rng.choice([hosts[0], *hosts])  # One is popular, so that its slots run out.
    buyer = sim.rng.choice([host for host in hosts if host is not seller])
    if sim.rng.random() < 0.1:
        return probe_others_task, sim, buyer, seller
    if sim.rng.random() < 0.1:
        return buy_from_any, sim, buyer
    able = task_calls.sellers_that_can_call(sim)
    if able and sim.rng.random() < task_calls.SHARE_OF_PURCHASES:
        return task_calls.buy_task_with_calls, sim, sim.rng.choice(able), sim.rng.choice(_TASK_IDS)
    if sim.rng.random() < SHARE_OF_DISTURBED:
        return buy_while_disturbed, sim, buyer, seller
    return buy_task, sim, buyer, seller, sim.rng.choice(_TASK_IDS)


async def act_on_sale(sim, trade, act):
    seller = sim.hosts[trade.seller]
    key = Owner.peer(sim.hosts[trade.buyer].node_id), trade.task_id
    outcome = State("failed", error="no result was found")
    if trade.is_transfer:
        outcome = sim.rng.choice((outcome, State("completed", result_ref="credited")))
    elif trade.ending == "completed" and not (work := Work.of(trade.job.prompt)).result_bytes:
        outcome = State("completed", result_ref=work.result.decode())

    async def command(node):
        trade.by_operator.add(act)
        # A command that is not refused may take effect, even if the daemon dies or its disk fails.
        trade.decisions += act != "refund"
        try:
            if act == "resolve":
                return await node.provider.operator.resolve(key, outcome)
            return await getattr(node.provider.operator, act)(key)
        except Refused:
            trade.decisions -= act != "refund"
            raise

    await seller.do(f"task {act}: {trade}", command)


async def resolve_order(sim, trade):
    """Look the payment up in the ledger, and say what it shows."""
    key = sim.hosts[trade.seller].node_id, trade.task_id

    async def command(node):
        order = sim.checker.order(trade)
        if order.queue_from is None:
            return
        if sim.ledger.has_returned(order.quote_id) and node.config.settlement == "x402":
            return  # Closing would dismiss a true refund that the chain has yet to confirm.
        if trio.current_time() <= sim.ledger.committing.get(order.quote_id, -1):
            return  # The ledger cannot yet say whether this payment has moved money.
        if order.is_prepaid and order.quote_id not in sim.ledger.charged:
            # Only the seller can make sure that a voucher stays unused, and a cancel asks for that.
            await node.requester.steps.cancel(key)
            return
        if order.quote_id not in sim.ledger.charged:
            sim.ledger.void.add(order.quote_id)  # Only now is "not paid" sure to stay true.
            trade.by_operator.add(f"not_paid {order.quote_id}")
            resolution = "not_paid"
        elif order.phase in ("paying", "funds_ambiguous"):
            resolution = "paid"
        else:
            resolution = "closed"
            trade.by_operator.add(resolution)
        sim.note(sim.hosts[trade.buyer], "order resolved", resolution, trade)
        await node.requester.steps.resolve(key, Resolve(resolution))

    if trade not in sim.being_resolved:
        sim.being_resolved.add(trade)
        await sim.hosts[trade.buyer].do(f"order resolve: {trade}", command)
        sim.being_resolved.remove(trade)


async def act_as_operator(sim):
    """An operator acts on some task or order, whether or not this is the time for it."""
    checker, trades = sim.checker, sim.checker.trades.values()
    sales = [candidate for candidate in trades if checker.sale(candidate)]
    sales += 3 * [
        candidate for candidate in sales if checker.sale(candidate).queue_from is not None
    ]
    orders = [
        candidate
        for candidate in trades
        if (o := checker.order(candidate)) and o.queue_from is not None
    ]
    if orders and sim.rng.random() < 0.4:
        await resolve_order(sim, sim.rng.choice(orders))
    elif sales:
        await act_on_sale(sim, sim.rng.choice(sales), sim.rng.choice(_ACTS))


async def clear_queues(sim):
    for trade in list(sim.checker.trades.values()):
        if (sale := sim.checker.sale(trade)) and sale.queue_from is not None:
            await act_on_sale(sim, trade, sim.rng.choice(("refund", "resolve")))
        if (order := sim.checker.order(trade)) and order.queue_from is not None:
            await resolve_order(sim, trade)
