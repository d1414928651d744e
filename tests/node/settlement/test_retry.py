"""The retry loop that payments, refunds and payouts share."""

import math

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.settlement.retry import ATTEMPT_TIMEOUT_SECS, TransferRunner
from tallynode.node.settlement.settler import Undecided


class ScriptedTransfer:
    """Each attempt takes the next of `script`: seconds to take before succeeding, or an error."""

    def __init__(self, name, *script, failed_writes=0):
        self.name, self.script, self.failed_writes = name, list(script), failed_writes
        self.attempted_at, self.doubts, self.outcomes = [], [], []

    async def attempt(self):
        self.attempted_at.append(trio.current_time())
        if isinstance(step := self.script.pop(0), Exception):
            raise step
        await trio.sleep(step)
        return "transaction"

    async def record_outcome(self, outcome):
        if self.failed_writes:
            self.failed_writes -= 1
            raise JournalUnavailable("the disk is full")
        self.outcomes.append(outcome)

    async def record_doubt(self, error):
        self.doubts.append(str(error))

    def max_pause_secs(self):
        return math.inf


async def run(*transfers, max_at_once=1):
    async with trio.open_nursery() as nursery:
        runner = TransferRunner(nursery, max_at_once)
        for transfer in transfers:
            runner.start(transfer)


async def test_an_attempt_that_hangs_is_given_up_and_frees_its_slot(autojump_clock):
    transfer = ScriptedTransfer("a", math.inf, 0)
    await run(transfer)
    assert transfer.attempted_at == [0, ATTEMPT_TIMEOUT_SECS + 1]
    assert transfer.doubts == [f"the attempt did not finish within {ATTEMPT_TIMEOUT_SECS} s"]
    assert transfer.outcomes == ["transaction"]


async def test_money_that_has_moved_is_not_sent_again_while_the_journal_fails(autojump_clock):
    transfer = ScriptedTransfer("a", 0, 0, failed_writes=3)
    await run(transfer)
    assert (transfer.attempted_at, transfer.outcomes) == ([0], ["transaction"])


async def test_pauses_grow_and_are_never_shorter_than_the_settler_asks(autojump_clock):
    rate_limited = Undecided("too many requests")
    rate_limited.wait_secs = 100
    transfer = ScriptedTransfer("a", Undecided("down"), Undecided("down"), rate_limited, 0)
    await run(transfer)
    assert transfer.attempted_at == [0, 1, 3, 103]


async def test_attempts_are_limited_and_a_name_runs_once(autojump_clock):
    transfers = [ScriptedTransfer(name, 10) for name in "abca"]
    await run(*transfers, max_at_once=2)
    assert sorted(transfer.attempted_at for transfer in transfers[:3]) == [[0], [0], [10]]
    assert transfers[3].attempted_at == []
