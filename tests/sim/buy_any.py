"""Buyers who name no provider, and the rule that such a task id is bought from one at most."""

import trio
from attrs import evolve

from tallynode.config.model import Audience
from tallynode.wire.a2a.documents import Brief
from tests.sim.work import prompt_for

_TASK_IDS = ("any0", "any1")  # No order is placed by name under these.
_SCRIPTS = (
    "buy",
    "buy&buy&buy buy",
    "buy&cancel buy",
    "prepare close buy reopen push buy",
    "prepare close buy&buy&push reopen buy",
    "prepare close&buy&push buy reopen push",
    "prepare close buy&reopen&push buy",
)


def _open_to(seller, audience):
    services = tuple(evolve(service, audience=audience) for service in seller.config.services)
    seller.configure(evolve(seller.config, services=services))


async def buy_from_any(sim, buyer):
    rng, task_id = sim.rng, sim.rng.choice(_TASK_IDS)
    prompt = prompt_for(buyer, rng.choice(("completed", "completed", "failed")))
    brief = Brief(task_id, prompt, service=rng.choice(("paid", "paid", "paid", "free")))
    sellers = [host for host in sim.hosts.values() if host is not buyer]
    for seller in sellers:  # A crash may leave the chosen order prepared, until `buy` is repeated.
        sim.checker.trade(seller.name, buyer.name, task_id).by_hand = True

    async def push(node):
        """By hand, every order under this id, abandoned or not."""
        for seller in sellers:
            if node.requester.orders.find(key := (seller.node_id, task_id)):
                await node.requester.steps.purchase(key)
                await node.requester.steps.submit(key)

    async def close(node):
        """The quote expires, and the chosen seller gives no other."""
        _open_to(sim.hosts[sim.names[node.requester.chosen_key(task_id)[0]]], Audience(frozenset()))
        sim.epoch_ns += 70 * 10**9

    async def reopen(node):
        for seller in sellers:
            _open_to(seller, Audience())

    steps = {
        "buy": lambda node: node.requester.buy_any(brief, wait=True),
        "prepare": lambda node: node.requester.prepare_any(brief),
        "cancel": lambda node: node.requester.steps.cancel(node.requester.chosen_key(task_id)),
        "push": push,
        "close": close,
        "reopen": reopen,
    }

    async def take(step):
        await trio.sleep(rng.choice((0, 0, 0.005, 0.03)))
        await buyer.do(f"{step} any: {task_id}", steps[step])

    for stage in rng.choice(_SCRIPTS).split():
        async with trio.open_nursery() as nursery:
            for step in stage.split("&"):
                nursery.start_soon(take, step)


def bought_twice(sim):
    """Yields each task id that two providers ran, or were sent a payment for."""
    for buyer in sim.hosts:
        for task_id in _TASK_IDS:
            trades = [sim.checker.trades.get((name, buyer, task_id)) for name in sim.hosts]
            ordered = [trade for trade in trades if trade and sim.checker.order(trade)]
            if len(ordered) > 1:
                sim.note(sim.hosts[buyer], "buy any", "left an order", task_id)
            if sum(_is_exposed(sim, trade) for trade in ordered) > 1:
                yield f"{buyer} bought {task_id} from two providers"


def _is_exposed(sim, trade):
    return bool(trade.job or trade.voucher or sim.checker.live_payments(trade))
