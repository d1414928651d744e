"""Fixed seeds in which money is a token, and faults planted where only those can find them."""

from collections import Counter

import pytest

from tallynode.node.chain.authorization import Used
from tallynode.node.chain.reader import TokenTransfer
from tallynode.node.settlement.settler import Declined
from tallynode.node.settlement.x402 import collect
from tallynode.node.settlement.x402.authorization import Watch, reported
from tests.sim.simulation import FIRST_CHAIN_SEED, simulate

SEEDS = range(FIRST_CHAIN_SEED, FIRST_CHAIN_SEED + 20)
HARD_CASES = (
    ("fault", "facilitator lies settle"),
    ("fault", "facilitator mines late"),
    ("fault", "chain down"),
    ("ledger", "refund"),
    ("task", "completed"),
)


def test_no_seed_breaks_an_invariant():
    reached = Counter()
    for outcome in map(simulate, SEEDS):
        assert outcome.invariant is None, str(outcome)
        reached += outcome.tallies
    assert [case for case in HARD_CASES if not reached[case]] == []
    assert simulate(SEEDS[-1]).digest == outcome.digest


def believe_success(patch):
    async def settle(watch, facilitator, payload, terms):
        reply, it = await facilitator.settle(payload, terms), watch.it
        transaction = reported(reply, watch.asset.network, it.value)
        if isinstance(fate := await watch.fate(), Used):
            return fate
        return Used(TokenTransfer(transaction, it.payer, it.payee, it.value, 0), 100)

    patch.setattr(Watch, "settle", settle)


def believe_failure(patch):
    async def settle(watch, facilitator, payload, terms):
        await facilitator.settle(payload, terms)
        if not isinstance(fate := await watch.fate(), Used):
            raise Declined("it said so")
        return fate

    patch.setattr(Watch, "settle", settle)


def settle_with_no_intent(patch):
    async def skip(case):
        pass

    patch.setattr(collect, "_intend", skip)


@pytest.mark.parametrize(
    ("plant", "invariants"),
    [
        pytest.param(believe_success, ("Paid", "Accounted"), marks=pytest.mark.slow),
        (believe_failure, ("Accounted",)),
        (settle_with_no_intent, ("Durable",)),
    ],
)
def test_the_checker_catches(plant, invariants, monkeypatch):
    plant(monkeypatch)
    outcomes = map(simulate, range(FIRST_CHAIN_SEED, FIRST_CHAIN_SEED + 200))
    assert next((it.invariant for it in outcomes if it.invariant), None) in invariants
