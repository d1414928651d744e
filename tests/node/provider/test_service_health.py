"""Who may buy from a service that is loading or failing."""

from functools import partial

import trio

from tallynode.node.executors.launcher import LOADING, READY, ProgramState
from tallynode.wire.a2a.documents import Busy, Rejected
from tests.support.trading import ACCEPTED, brief, together, trading

OTHER = brief(task_id="other")


def set_state(seller, state):
    for program in seller.node.provider.catalog.programs:
        seller.launcher.states.set(program, state)


@trading
async def test_buyers_wait_unpaid_while_a_service_loads(nodes):
    seller, client = await nodes.raw_pair()
    set_state(seller, LOADING)
    assert (await client.prepare(brief()), seller.tasks()) == (Busy(), [])

    async def finish_loading():
        await trio.sleep(1)
        set_state(seller, READY)

    proof, _ = await together(partial(client.purchase, brief()), finish_loading)
    assert await client.submit(brief(), proof) == ACCEPTED


@trading
async def test_a_failing_service_sells_nothing_and_refunds_what_was_paid(nodes):
    seller, client = await nodes.raw_pair()
    doomed = brief(prompt="not_started")
    proof = await client.purchase(doomed)
    set_state(seller, ProgramState("failing", "a private path"))
    refusal = await client.prepare(OTHER)
    assert isinstance(refusal, Rejected) and "private" not in str(refusal)
    assert await client.submit(doomed, proof) == ACCEPTED
    await trio.sleep(1)
    assert seller.settler.refunds == [(proof.quote_id, 25)]
