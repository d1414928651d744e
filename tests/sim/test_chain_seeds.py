"""Fixed seeds in which money is a token, and faults planted where only those can find them."""

from collections import Counter
from contextlib import suppress

import pytest

from tallynode.node.chain.authorization import Used
from tallynode.node.chain.reader import TokenTransfer
from tallynode.node.settlement.settler import Declined, Undecided
from tallynode.node.settlement.x402 import collect
from tallynode.node.settlement.x402.authorization import AuthorizationOnChain
from tests.sim import chain, faults
from tests.sim.simulation import FIRST_CHAIN_SEED, simulate

SEEDS = range(FIRST_CHAIN_SEED, FIRST_CHAIN_SEED + 20)
HARD_CASES = (
    ("fault", "facilitator lies settle"),
    ("fault", "facilitator mines late"),
    ("fault", "chain down"),
    ("ledger", "refund"),
    ("task", "completed"),
    ("balance", "debit"),
    ("balance", "withdrawal"),
)


def test_no_seed_breaks_an_invariant():
    reached = Counter()
    for outcome in map(simulate, SEEDS):
        assert outcome.invariant is None, str(outcome)
        reached += outcome.tallies
    assert [case for case in HARD_CASES if not reached[case]] == []
    assert simulate(SEEDS[-1]).digest == outcome.digest


def with_facilitator_that(patch, *kinds):
    """Give every seed these faults of the facilitator and no others, so that few seeds suffice."""
    chances = {f"facilitator {kind}": 0.7 for kind in kinds}
    patch.setattr(faults, "chances", lambda rng: dict(chances))
    patch.setattr(chain, "_CHANCES", {})


def believe_success(patch):
    with_facilitator_that(patch, "lies")

    async def settle(on_chain, facilitator, payload, requirements, **options):
        signed, network = on_chain.authorization, on_chain.asset.network
        transaction = await facilitator.settle(payload, requirements, network, signed.value)
        if isinstance(status := await on_chain.status(), Used):
            return status
        return Used(TokenTransfer(transaction, signed.payer, signed.payee, signed.value, 0), 100)

    patch.setattr(AuthorizationOnChain, "settle", settle)


def believe_failure(patch):
    with_facilitator_that(patch, "refuses", "mines late")

    async def settle(on_chain, facilitator, payload, requirements, **options):
        network, amount = on_chain.asset.network, on_chain.authorization.value
        with suppress(Undecided):
            await facilitator.settle(payload, requirements, network, amount)
        if not isinstance(status := await on_chain.status(), Used):
            raise Declined("the facilitator did not report success")
        return status

    patch.setattr(AuthorizationOnChain, "settle", settle)


def settle_with_no_intent(patch):
    async def skip(progress, tracker):
        pass

    patch.setattr(collect, "_record_intent", skip)


@pytest.mark.parametrize(
    ("plant", "invariants"),
    [
        (believe_success, ("Paid", "Accounted")),
        (believe_failure, ("Accounted",)),
        (settle_with_no_intent, ("Durable",)),
    ],
)
def test_the_checker_catches(plant, invariants, monkeypatch):
    plant(monkeypatch)
    outcomes = map(simulate, range(FIRST_CHAIN_SEED, FIRST_CHAIN_SEED + 200))
    caught = next((outcome for outcome in outcomes if outcome.invariant), None)
    assert caught is not None
    print(caught)
    assert caught.invariant in invariants, str(caught)
