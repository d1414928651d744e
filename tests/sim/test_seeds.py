"""About a minute of fixed seeds, and the promise that a seed decides everything."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.sim import buy_any, faults, users
from tests.sim.simulation import simulate

SEEDS = range(160)

# The seeds must get this far, or a clean run would say little.
HARD_CASES = (
    ("fault", "crash before a sync"),
    ("fault", "crash after a sync"),
    ("fault", "write lost"),
    ("fault", "write lands yet fails"),
    ("fault", "partition"),
    ("payment", "sent again"),
    ("order", "funds_ambiguous"),
    ("order", "refunded"),
    ("ledger", "remainder"),
    ("sale", "stranded, settled"),
    ("sale", "interrupted, settled"),
    ("sale", "revoked, refunded"),
    ("sale", "retired, settled"),
    ("outside", "attach with handle"),
    ("outside", "attach with no handle"),
    ("prepare reply", "busy"),
    ("task", "completed"),
    ("fault", "worker loads slowly"),
    ("fault", "worker is broken"),
    ("fault", "worker killed"),
    ("worker", "timed out"),
    ("stop", "waits for a task"),
    ("reload", "revision replaced"),
    ("result", "downloaded"),
    ("question", "answered"),
    ("question", "expired"),
    ("task purchase", "paid"),
    ("task purchase", "over budget"),
    ("payment", "settled at once"),
    ("balance", "top-up"),
    ("balance", "debit"),
    ("balance", "refund"),
    ("balance", "withdrawal"),
    ("balance", "return by the seller"),
    ("voucher", "sent again"),
    ("voucher refused", "rejected"),
    ("fault", "voucher replayed"),
    ("fault", "voucher sent with another brief"),
    ("reload", "prepay removed"),
    ("fair", "the money"),
    ("fair", "the result"),
)


@pytest.mark.timeout(600)
def test_no_seed_breaks_an_invariant():
    reached = Counter()
    for outcome in map(simulate, SEEDS):
        assert outcome.invariant is None, str(outcome)
        reached += outcome.tallies
    assert [case for case in HARD_CASES if not reached[case]] == []


def test_seeds_in_which_buy_any_leaves_one_provider_for_another(monkeypatch):
    """This case is too rare for the fixed seeds to be sure of reaching it."""
    monkeypatch.setattr(
        users, "choose_purchase", lambda sim: (buy_any.buy_from_any, sim, sim.hosts["ann"])
    )
    monkeypatch.setattr(buy_any, "_SCRIPTS", ("prepare close buy reopen push buy",))
    monkeypatch.setattr(faults, "chances", lambda rng: {})
    outcomes = [simulate(seed) for seed in range(1, 6)]
    assert [str(outcome) for outcome in outcomes if outcome.invariant] == []
    assert any(outcome.tallies["buy any", "left an order"] for outcome in outcomes)


def test_a_seed_gives_the_same_run_each_time():
    digests = [simulate(seed).digest for seed in range(5)]
    assert [simulate(seed).digest for seed in reversed(range(5))] == digests[::-1]
    assert len(set(digests)) == len(digests)


def test_a_replay_in_another_process_is_the_same_run():
    def replay(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.sim", "--replay", "3"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    trace = replay("1")
    assert trace == replay("2")
    assert trace.endswith(f"digest {simulate(3).digest}\n")
