"""The checks of the invariant *Fair*: a buyer who paid ends with the result or with the money.

The money is what the ledger moved. The result is what the task produced, and the buyer has the
result only if those bytes are on the buyer's disk. `_excuse` lists every permitted exception.
"""

from tests.sim.rows import TOP_UP
from tests.sim.work import Work

_SECOND = 10**9


class Fairness:
    def __init__(self, sim, checker):
        self._sim, self._checker = sim, checker

    def _require(self, holds, trade, otherwise):
        self._checker.require(holds, "Fair", trade, otherwise)

    # What is checked as it happens.

    def pool_answered(self, host, trade, attempt, outcome):
        """Compare the outcome that a worker pool gives with what its workers really did."""
        job, work, began = attempt.job, Work.of(attempt.job.prompt), attempt.has_begun
        if outcome.never_began:
            idle = not began or attempt.answer == "not_started"
            self._checker.require(idle, "Once", trade, "reported as not begun, and it had begun")
            return
        self._require(began, trade, f"{outcome.kind}, although no worker began it")
        if not began:
            return
        if outcome.kind == "failed" and "timed out" in outcome.error:
            self._sim.note(host, "worker", "timed out", trade)
            is_too_long = work.seconds >= job.timeout_secs
            self._require(is_too_long, trade, f"timed out, although it takes {work.seconds} s")
        elif outcome.kind == "failed":
            too_large = len(work.result) > job.max_output_bytes
            self._require(attempt.answer == "failed" or too_large, trade, "failed with no cause")
        elif outcome.kind == "lost":
            self._require(attempt.answer is None, trade, "its worker's answer was dropped")
            self._require(not outcome.stopped, trade, "its worker was ended while it ran")

    def task_killed(self, host, trade):
        if not host.dying:
            self._sim.note(host, "stop", "ended a task", trade)
            self._require(host.may_end_tasks(), trade, "ended by a stop that had to wait for it")

    def stopped(self, host):
        """A graceful stop is over, and the daemon is about to exit."""
        for trade in self._checker.trades.values():
            if trade.seller == host.name and trade.job and not trade.outlives:
                self._require(trade.ending, trade, "still running at the end of a graceful stop")

    def sale_changed(self, host, trade, old, new, now_ns):
        if not (old and new) or old.phase == new.phase:
            return
        if new.phase == "finished":
            trade.told, trade.finished_at = new.body["outcome"]["state"], now_ns
        elif new.phase == "retired" and self._is_owed(trade) and trade.told == "completed":
            secs = self._checker.limits(host, old.body["service"]).reservation_retention_secs
            trade.lapsed = now_ns >= trade.finished_at + secs * _SECOND
            self._require(trade.lapsed, trade, "its result was retired early, and unread")

    def order_changed(self, host, trade):
        if not trade.collected and self._holds_result(trade):
            trade.collected = True
            is_download = self._checker.order(trade).body["download"] == "kept"
            self._sim.note(host, "result", "downloaded" if is_download else "received", trade)

    # What must become true once the faults have stopped.

    def uncollected(self):
        """Each buyer's daemon fetches and keeps every result of which it could know."""
        for trade in self._checker.trades.values():
            if trade.collected and not self._holds_result(trade):
                yield f"{trade}: its buyer had the result, and lost it"
            if self._is_owed(trade) and trade.told == "completed":
                order = self._checker.order(trade)
                if order.body["accepted"] or (order.body["driven"] and not trade.submitted_raw):
                    yield f"{trade}: its result is on offer, and the order is {order}"

    def unfair(self):
        """Once every deadline has passed, and with no operator's help, nothing is owed."""
        for trade in self._checker.trades.values():
            if self._is_owed(trade):
                sale = self._checker.sale(trade)
                yield f"{trade}: its buyer has neither the result nor the money; the sale is {sale}"

    def tally(self):
        for trade in self._checker.trades.values():
            if trade.charge:
                self._sim.note(None, "fair", self._how_settled(trade), trade)

    def _is_owed(self, trade):
        return trade.charge is not None and self._how_settled(trade) is None

    def _how_settled(self, trade):
        if trade.charge in self._sim.ledger.refunded:
            return "the money"
        if trade.service == TOP_UP and trade.ending:
            return "the balance"
        return "the result" if trade.collected else _excuse(trade)

    def _holds_result(self, trade):
        order = None if trade.is_transfer else self._checker.order(trade)
        if not (order and order.body["state"] and order.body["state"]["state"] == "completed"):
            return False
        held = self._sim.hosts[trade.buyer].rows.result(order.body["state"]["result_ref"])
        return held == Work.of(order.body["brief"]["prompt"]).result


def _excuse(trade):
    """Return why a buyer may have neither the result nor the money, or None."""
    if trade.told == "cancelled" and trade.cancel_asked and trade.job:
        return "the buyer cancelled a task that had begun"
    if trade.told == "cancelled" and trade.left_unanswered:
        return "the buyer left a question unanswered"
    if trade.lapsed:
        return "the buyer did not collect the result in time"
    if trade.told == trade.ending == "failed" and not trade.refunds_failure:
        return "the service does not refund failures"
    if trade.decisions or "closed" in trade.by_operator:
        return "an operator decided"
    return None
