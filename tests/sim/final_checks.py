"""What must become true once the faults have stopped. Each function yields what is not yet."""

from tests.sim.rows import TOP_UP, WITHDRAWAL


def _moved(sim, trade):
    """Return what a trade has moved from its buyer's wallet to its seller's."""
    kept = sim.ledger.kept(trade.charge)
    if trade.service == WITHDRAWAL:
        return kept - sim.ledger.charged[trade.charge]
    return 0 if trade.is_debited else kept


def _queued(host, row):
    return row.queue_from is not None and row.queue_from <= host.now_ns()


def under_way(sim):
    """With no operator's help, everything comes to an end or to a queue."""
    for trade in sim.checker.trades.values():
        sale, order = sim.checker.sale(trade), sim.checker.order(trade)
        if sale and (sale.phase == "running" or sale.money in ("settling", "refund_owed")):
            yield f"{trade}: the sale is {sale}"
        is_noted = order and order.phase == "refunded" and not sale.note_waits if sale else False
        if trade.charge in sim.ledger.refunded and not is_noted:
            yield f"{trade}: the refund note has not arrived"
        if (sent := sim.ledger.remainders.get(trade.charge)) and order.remainder != sent:
            yield f"{trade}: the note of its remainder has not arrived"
        is_done = trade.told == trade.ending == "completed" and "resolve" not in trade.by_operator
        if is_done and sim.checker.unused(trade) and not sim.ledger.has_returned(trade.charge):
            yield f"{trade}: what it left unused has not been refunded"
        if order is None:
            continue
        said = (order.body["state"] or {}).get("state")
        if order.phase == "refunded" and said in ("accepted", "running"):
            yield f"{trade}: refunded, yet its task is shown as {said}"
        driven = order.body["driven"] or not (trade.by_hand or order.phase == "refused")
        moving = ("prepared", "refused", "paying", "paid") if driven else ()
        if order.phase in ("submitting", "submitted", *moving):
            yield f"{trade}: the order is {order}"


def overdue(sim):
    """Once every retention has passed, nothing is held, and all that is left is in a queue."""
    yield from under_way(sim)
    for trade in sim.checker.trades.values():
        sale, order = sim.checker.sale(trade), sim.checker.order(trade)
        if sale and sale.phase in ("reserved", "paid", "stranded"):
            yield f"{trade}: the sale is still {sale}"
        for host, row in ((trade.seller, sale), (trade.buyer, order)):
            if row and row.queue_from is not None and not _queued(sim.hosts[host], row):
                yield f"{trade}: {row}, and not yet in the queue of {host}"


def unresolved(sim):
    """The operators' commands are enough to empty both queues."""
    yield from under_way(sim)
    for host in sim.hosts.values():
        for key, row in (*host.rows.sales.items(), *host.rows.orders.items()):
            if row.queue_from is not None:
                yield f"{host.name} cannot settle {key}, which is {row}"


def unreturned(sim):
    """Every prepaid balance goes back to its buyer, and leaves nothing in a queue."""
    yield from unresolved(sim)
    yield from sim.checker.prepaid.unreturned()


def differences(sim):
    """Both sides' journals agree with the money that has moved between wallets, to the unit."""
    kept = [(trade, _moved(sim, trade)) for trade in sim.checker.trades.values() if trade.charge]
    for name, host in sim.hosts.items():
        # A top-up that was credited and a withdrawal only change a balance, and are no earnings.
        sales = [
            row
            for row in host.rows.sales.values()
            if row.body["service"] != WITHDRAWAL
            and not (row.body["service"] == TOP_UP and row.launched)
        ]
        earned = sum(int(row.amount) for row in sales if row.money == "settled")
        for row in sales:
            remainder = row.money == "refunded" and host.rows.payment(row.quote_id)["refund_amount"]
            earned += int(row.amount) - int(remainder) if remainder else 0
        received = sum(amount for trade, amount in kept if trade.seller == name)
        if not earned == (total := host.rows.net_earnings()) == received:
            yield f"{name} booked {earned} as earned, totals {total}, and received {received}"
        spent = sum(host.rows.spend.values()) - sim.checker.prepaid.spent_in_error(name)
        paid = sum(amount for trade, amount in kept if trade.buyer == name)
        if spent != paid:
            yield f"{name} booked {spent} as spent, and paid {paid}"
