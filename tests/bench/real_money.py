"""Throughput with x402 payments on a local chain, paying for each task and paying ahead."""

from contextlib import ExitStack

from tests.bench.pairs import PRICE, Tallynode, fresh, in_turn
from tests.bench.report import Samples, ratio
from tests.support.chain import USDC, open_chain, open_facilitator
from tests.support.daemon import eventually

BLOCK_SECS = 2  # Base has this interval.
BLOCKS_PER_RUN = 3  # A run that pays for each task has this many tasks for each one at once.
MOST_REPEATS = 3  # The blocks set the rate of paying for each task, so that rate varies little.
FUNDS = 10**9
EACH, PREPAID = "paid for each task", "prepaid"
# For each row, the tasks at once, and a prepaid run's tasks as a multiple of --tasks.
ROWS = {"One at a time": (1, 1), "16 at once": (16, 4)}


class OnChain(Tallynode):
    """Two tallynode daemons that trade the service `paid` in the chain's token."""

    def __init__(self, rig, anvil, prepays):
        super().__init__(rig, prepays)
        self._anvil, self._payee = anvil, anvil.wallet()
        price = {**USDC, "amount": str(PRICE), "pay_to": self._payee.address}
        self.seller.services = [self.seller.services[0] | {"price": price}]
        self.seller.use_chain(anvil, self._payee, rig.enter_context(open_facilitator(anvil)))
        self.buyer.use_chain(anvil, anvil.wallet(FUNDS))

    def measure(self, kind, count, at_once):
        sample = super().measure(kind, count, at_once)
        if (paid := self._anvil.balance(self._payee.address)) < PRICE * self.runs():
            raise RuntimeError(f"{self.runs()} tasks ran, but the seller's wallet has only {paid}")
        return sample


def _wait_for_a_block(anvil):
    """Begin a run just after a block, as each later task of the run begins."""
    last = anvil.rpc("eth_blockNumber")
    eventually(lambda: anvil.rpc("eth_blockNumber") != last)


def chain(options):
    """Real money on a chain with 2 s blocks: prepaid tasks against paying for each task."""
    samples = Samples()
    with ExitStack() as stack:
        anvil = stack.enter_context(open_chain())
        pairs = {
            name: stack.enter_context(fresh(OnChain, options, anvil=anvil, prepays=name == PREPAID))
            for name in (EACH, PREPAID)
        }
        pairs[PREPAID].warm_up(options.warm_up)
        # Until this call, the chain also mines a block for each transaction.
        anvil.rpc("evm_setIntervalMining", BLOCK_SECS)
        for repeat in range(min(options.repeats, MOST_REPEATS)):
            for row, (at_once, length) in ROWS.items():
                for name in in_turn(list(pairs), repeat):
                    if name == EACH:
                        _wait_for_a_block(anvil)
                    count = BLOCKS_PER_RUN * at_once if name == EACH else length * options.tasks
                    samples[row, name].append(pairs[name].measure("paid", count, at_once))
    samples.print(f"Real money on a chain with {BLOCK_SECS} s blocks", "Workload")
    return [
        (
            f"Real money, prepaid, {row.lower()}",
            ratio(samples.column(row, PREPAID), samples.column(row, EACH), "paying for each task"),
        )
        for row in ROWS
    ]
