"""What a batch will cost, the limits on that, and what it did cost."""

from collections import Counter
from fractions import Fraction

from tallynode.client.failure import Failure
from tallynode.node.cli.commands.buy.batch_plan import Asset, Plan, PlannedTask
from tallynode.node.cli.support.format import count, in_tokens
from tallynode.wire.admin.common import TokenView
from tallynode.wire.admin.orders import BuyReply


def _refused(cause: str) -> Failure:
    return Failure("max_total", f"{cause}\nNothing was bought.")


class Budget:
    """The money of one run. Raises Failure if the plan's total is over `max_total`."""

    def __init__(
        self, plan: Plan, tokens: list[TokenView], max_price: str | None, max_total: str | None
    ) -> None:
        self._plan, self._tokens, self._max_price = plan, tokens, max_price
        self._has_max_total = max_total is not None
        self._paid: Counter[Asset] = Counter()
        self._max_price_units: int | None = None
        if max_total is None or not (total := +plan.total):
            return
        if len(total) > 1:
            raise _refused(f"--max-total is one amount, and the batch costs {self._shown(total)}")
        [(asset, amount)] = total.items()
        if amount > self._atomic(max_total, asset):
            raise _refused(
                f"the batch costs up to {self._shown(total)}, over --max-total {max_total}"
            )
        if max_price is not None:
            self._max_price_units = self._atomic(max_price, asset)

    def cap(self, task: PlannedTask) -> str | None:
        """Return a task's `max_price`. With --max-total, no task may cost more than was planned."""
        if not self._has_max_total or task.price is None:
            return self._max_price
        limit = self._max_price_units
        return str(task.price if limit is None else min(task.price, limit))

    def record(self, task: PlannedTask, order: BuyReply) -> None:
        if task.price is not None and order.network and order.asset:
            self._paid[order.network, order.asset] += int(order.charged)

    def total_sentence(self) -> str:
        plan, total = self._plan, +self._plan.total
        new = count(plan.rows - plan.resumed - plan.skipped, "task")
        earlier = f", and {plan.resumed} from an earlier run" if plan.resumed else ""
        cost = f" The total is up to {self._shown(total)}." if total else ""
        return f"{new} to buy{earlier}.{cost}"

    def paid_sentences(self) -> list[str]:
        return [f"Paid {self._shown({asset: paid})}." for asset, paid in self._paid.items()]

    def _shown(self, amounts: dict[Asset, int]) -> str:
        return " and ".join(
            f"{in_tokens(amount, network, asset, self._tokens) or f'{amount} {asset}'} on {network}"
            for (network, asset), amount in amounts.items()
        )

    def _atomic(self, written: str, asset: Asset) -> int:
        number, _, symbol = written.partition(" ")
        if not symbol:
            return int(number)
        for token in self._tokens:
            if (token.network, token.asset) == asset and token.symbol.lower() == symbol.lower():
                return int(Fraction(number) * 10**token.decimals)
        raise _refused(
            f"the batch costs {self._shown(+self._plan.total)}, which is not in {symbol}"
        )
