"""What must become true once the faults have stopped. Each function yields what is not yet."""


def _queued(host, row):
    return row.queue_from is not None and row.queue_from <= host.now_ns()


def under_way(sim):
    """With no operator's help, everything comes to an end or to a queue."""
    for trade in sim.checker.trades.values():
        sale, order = sim.checker.sale(trade), sim.checker.order(trade)
        if sale and (sale.phase == "running" or sale.money in ("settling", "refund_owed")):
            yield f"{trade}: the sale is {sale}"
        if trade.charge in sim.ledger.refunded and (sale.note_waits or order.phase != "refunded"):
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


def differences(sim):
    """Both sides' journals agree with the settler's ledger, to the unit."""
    kept = [
        (trade, sim.ledger.kept(trade.charge))
        for trade in sim.checker.trades.values()
        if trade.charge
    ]
    for name, host in sim.hosts.items():
        earned = sum(int(row.amount) for row in host.rows.sales.values() if row.money == "settled")
        for row in host.rows.sales.values():
            remainder = row.money == "refunded" and host.rows.payment(row.quote_id)["refund_amount"]
            earned += int(row.amount) - int(remainder) if remainder else 0
        received = sum(amount for trade, amount in kept if trade.seller == name)
        if not earned == (total := host.rows.net_earnings()) == received:
            yield f"{name} booked {earned} as earned, totals {total}, and received {received}"
        spent = sum(host.rows.spend.values())
        paid = sum(amount for trade, amount in kept if trade.buyer == name)
        if spent != paid:
            yield f"{name} booked {spent} as spent, and paid {paid}"
