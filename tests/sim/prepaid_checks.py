"""The checks of prepaid balances, from the checker's own account of each balance.

That account is credited with the top-ups that the ledger has moved, and debited with the vouchers
that were seen leaving the buyer. A debit is also entered in the ledger, under the voucher's id, so
every check of a task that is paid for by itself applies to a prepaid task too.
"""

import json
from collections import Counter

import msgpack
from attrs import define

from tests.sim.rows import TOP_UP, WITHDRAWAL

SERVICE = "tally.prepaid"
_REFUSED = 0x8100


@define
class Voucher:
    """A voucher that has left its buyer, with the brief that the buyer's order has."""

    id: str
    trade: object
    brief: dict
    amount: int
    # This is the start of the seller's daemon that refused the voucher. A later daemon may take the
    # voucher if the refusal never reached the buyer.
    refused_in: int | None = None


def _account_of(trade):
    return trade.seller, trade.buyer


def voucher_call(body):
    """Return the fields of a call to `tally.prepaid`, or None unless the call holds a voucher."""
    call = msgpack.unpackb(body)
    return call if call["ask"] == "debit" else None


class PrepaidChecks:
    """Each account goes by the names of its seller and its buyer."""

    def __init__(self, sim, checker):
        self.balances = Counter()  # What each seller owes to each buyer.
        self.withdrawals = {}  # The trade of each withdrawal, by the id of its debit.
        self._sim, self._checker, self._ledger = sim, checker, sim.ledger
        self._require = checker.require
        self._vouchers = {}  # By their signed bytes.
        self._entries = {}  # What the current batch has done to each account, in words.

    # What is sent.

    def calling(self, host, seller, body):
        if (call := voucher_call(body)) is None:
            return
        signed, trade = call["voucher"], self._checker.trade(seller, host.name, _task_id(call))
        order = self._checker.order(trade)
        stored = order and order.is_prepaid and order.body["quoted"]["payload"] == signed
        # A call that began before the refund note came may still repeat the voucher afterwards.
        is_late_repeat = stored and signed in self._vouchers and order.phase == "refunded"
        stored = stored and (order.day is not None or is_late_repeat)
        self._require(stored, "Durable", trade, "a voucher left before it was on disk")
        event = (
            "revoked" if call["revoke"] else "sent again" if signed in self._vouchers else "sent"
        )
        self._sim.note(host, "voucher", event, trade)
        if stored and signed not in self._vouchers:
            is_alone = not (trade.voucher or self._checker.live_payments(trade))
            self._require(is_alone, "One charge", trade, "a voucher left beside another payment")
            amount = int(json.loads(signed)["amount"])
            self._require(amount == order.price, "Spend", trade, "its voucher has another amount")
            self._vouchers[signed] = Voucher(order.quote_id, trade, order.body["brief"], amount)
            trade.voucher = order.quote_id

    def replying(self, host, request, response):
        if (call := voucher_call(request.body)) is None:
            return
        voucher = self._vouchers[call["voucher"]]
        trade = voucher.trade
        if response.status == 0:
            self._require(trade.charge == voucher.id, "Durable", trade, "a receipt with no debit")
        elif response.status == _REFUSED and _task_id(call) == trade.task_id:
            reason = msgpack.unpackb(response.body)["reason"]
            self._sim.note(host, "voucher refused", reason, trade)
            self._require(trade.charge != voucher.id, "Accounted", trade, "debited, and refused")
            voucher.refused_in = host.starts

    # What reaches a seller's disk.

    def sale_changed(self, host, trade, old, new, new_payment):
        """`new_payment` is the record of a payment that this change has added, or else empty."""
        if new is None or new.quote_id is None:
            return
        if trade.service == TOP_UP and new.launched and not (old and old.launched):
            self._credit(host, trade, new)
        if new_payment.get("prepaid"):
            self._debit(host, trade, new, new_payment["voucher"])
        is_refunded = trade.is_debited and new.money in ("refund_owed", "refunded")
        if is_refunded and not (trade.is_transfer or self._ledger.has_returned(new.quote_id)):
            amount = int(host.rows.payment(new.quote_id)["refund_amount"] or new.amount)
            self._checker.refunding(host, new.quote_id, amount)
            self._checker.returned(host, new.quote_id, amount)
            self._enter(host, trade, "refund", amount)

    def _enter(self, host, trade, entry, amount):
        self._sim.note(host, "balance", entry, f"{amount} for {trade}")
        self.balances[_account_of(trade)] += amount
        self._entries.setdefault(_account_of(trade), set()).add(entry)

    def _credit(self, host, trade, sale):
        paid = self._ledger.kept(sale.quote_id)
        is_paid = paid == sale.price and not trade.refund_asked
        self._require(is_paid, "Paid", trade, f"credited {sale.price} with {paid} paid")
        trade.ending = "completed"
        self._enter(host, trade, "top-up", paid)

    def _debit(self, host, trade, sale, signed):
        amount, brief = int(sale.amount), sale.body["brief"]
        if signed or trade.service != WITHDRAWAL:
            voucher = self._vouchers.get(signed)
            is_for_this = voucher and (voucher.trade, voucher.brief) == (trade, brief)
            is_for_this = is_for_this and (voucher.id, voucher.amount) == (sale.quote_id, amount)
            self._require(is_for_this, "Paid", trade, "its voucher is for another brief or price")
            if not is_for_this:
                return
            is_refused = voucher.refused_in == host.starts
            self._require(not is_refused, "Accounted", trade, "debited after its refusal")
            is_held = trade.voucher == voucher.id
            self._require(is_held, "Accounted", trade, "debited after its buyer let the money go")
        entry = "debit"
        if trade.service == WITHDRAWAL:
            entry = "withdrawal" if signed else "return by the seller"
            self.withdrawals[sale.quote_id], trade.ending = trade, "completed"
        trade.is_debited = True
        self._enter(host, trade, entry, -amount)
        self._checker.debited(host, trade, sale)

    # What reaches a buyer's disk.

    def order_changed(self, trade, order):
        """A buyer may count a voucher's money as its own again only if nothing was debited."""
        is_held = order.quote_id == trade.voucher and order.day is not None
        if trade.voucher and not is_held and order.phase != "refunded":
            is_unused = trade.charge != trade.voucher
            self._require(is_unused, "Accounted", trade, "its buyer let go of a debited voucher")
            trade.voucher = None

    def payment_began(self, host, trade, order, limit, changes):
        """Check a top-up or a payment against `max_per_day`. `changes` are those of its batch."""
        if order.is_prepaid:
            return  # A voucher only moves money from a balance to the day's spend.
        if trade.service == TOP_UP:
            self._require(order.price <= limit.prepay, "Spend", trade, "more than `prepay`")
        before, total = {key: old for key, old, _ in changes}, 0
        for key, other in host.rows.orders.items():
            # Another change of this batch may have come before this order's change or after it.
            states = (other,) if other is order else (other, before.get(key, other))
            total += min(self._share_of_day(state, order.day) for state in states)
        why = f"the balances and the day's spend come to {total}, over {limit.max_per_day}"
        self._require(total <= limit.max_per_day, "Spend", trade, why)

    def _share_of_day(self, order, day):
        """Return what an order adds to the sum of its buyer's balances and that day's spend."""
        if order is None or order.quote_id is None:
            return 0
        if order.service == WITHDRAWAL:
            trade = self.withdrawals.get(order.quote_id)
            is_written_off = trade and "closed" in trade.by_operator
            return (
                -order.price if is_written_off or self._ledger.has_returned(order.quote_id) else 0
            )
        if order.day is None:
            return 0
        spend = order.held if order.day == day else 0
        if order.service == TOP_UP:
            return spend if order.held else order.price
        return spend - order.held if order.is_prepaid else spend

    # After each batch.

    def synced(self, host):
        entries, self._entries = self._entries, {}
        for buyer in self._sim.hosts:
            account, row = (host.name, buyer), host.rows.accounts.get(("provider", buyer))
            owed, booked = self.balances[account], row.balance if row else 0
            if owed == booked >= 0:
                continue
            subject, made = f"the balance of {buyer} at {host.name}", entries.get(account, ())
            self._require(owed >= 0 or "debit" not in made, "Paid", subject, "a debit is uncovered")
            self._require(min(owed, booked) >= 0, "Balanced", subject, "it is overdrawn")
            self._require(
                made or booked > owed, "One charge", subject, "debited with no new voucher"
            )
            self._sim.fail("Accounted", f"{subject}: booked as {booked}, and it is {owed}")
        for (role, peer), row in host.rows.accounts.items():
            account = (host.name, peer) if role == "provider" else (peer, host.name)
            if row.is_disputed:
                self._sim.note(host, "balance", "disputed", peer)
                subject = f"the balance of {account[1]} at {account[0]}"
                self._require(self._written_off(account), "Accounted", subject, "it is disputed")

    def _written_off(self, account):
        """Return the top-ups that a buyer's operator has closed, and that the seller credited."""
        return [
            trade
            for trade in self._checker.trades.values()
            if _account_of(trade) == account and trade.service == TOP_UP
            if "closed" in trade.by_operator and trade.ending
        ]

    # What must become true in the end.

    def unreturned(self):
        """Every balance goes back to its buyer's wallet, and both nodes know that."""
        for host in self._sim.hosts.values():
            for (role, peer), row in host.rows.accounts.items():
                if not row.is_empty:
                    yield f"{host.name} is the {role} of an account with {peer} that is {row}"
        for debit, trade in self.withdrawals.items():
            if self._ledger.kept(debit):
                yield f"{trade}: the money has not reached its buyer"

    def spent_in_error(self, buyer):
        """Return what a buyer counts as spent because its operator closed a credited top-up."""
        closed = (trade for name in self._sim.hosts for trade in self._written_off((name, buyer)))
        return sum(
            order.held for order in map(self._checker.order, closed) if order.day is not None
        )


def _task_id(call):
    return call["brief"]["task_id"]
