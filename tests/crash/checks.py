"""Comparing the two journals with each other, and with the runs that the tasks recorded."""

from collections import Counter

from attrs import frozen

from tallynode.wire.payments.prepaid import TOP_UP


@frozen(kw_only=True)
class TradeRecords:
    """What each party recorded. The dictionaries and `runs` are keyed by task id."""

    sold: dict
    bought: dict
    sold_transfers: dict  # The top-ups and withdrawals, which `sold` and `bought` leave out.
    bought_transfers: dict
    accounts: list  # The prepaid accounts of both nodes.
    earnings: list
    spent: int
    runs: Counter
    prompts: dict
    reported: dict  # The state with which `buy` answered.
    held: dict  # The results on the buyer's disk.

    @property
    def earned(self):
        return sum(day.paid - day.refunded for day in self.earnings)


def _result_of(prompt):
    verb, _, argument = prompt.partition(":")
    return b"x" * int(argument) if verb == "big" else prompt.encode()


def _how_payment_ended(records, task_id):
    """Return what the buyer got for a payment, or None unless it got exactly one of the two."""
    sale, order, prompt = records.sold[task_id], records.bought[task_id], records.prompts[task_id]
    if sale.payment.state == "refunded" and order.phase == "refunded":
        is_due = sale.outcome.state != "completed" and task_id not in records.held
        return "a refund" if is_due else None
    if sale.payment.state != "settled" or sale.outcome != order.state:
        return None
    is_held = records.runs[task_id] and records.held.get(task_id) == _result_of(prompt)
    return "a result" if is_held else None


def _is_paid(records, task_id):
    sale, order = records.sold.get(task_id), records.bought.get(task_id)
    if not (sale and sale.payment and order and order.quoted):
        return False
    paid, quoted = sale.payment, order.quoted
    return (paid.quote_id, paid.price, sale.price) == (quoted.quote_id, quoted.price, quoted.price)


def _how_transfer_ended(records, task_id):
    """Return what both nodes say that a top-up or a withdrawal did, or None if they differ."""
    sale, order = records.sold_transfers.get(task_id), records.bought_transfers.get(task_id)
    if not (sale and sale.payment):
        return "nothing" if order and order.spent_on is None else None
    paid, quoted = sale.payment, order and order.quoted
    if not quoted or (paid.quote_id, paid.price) != (quoted.quote_id, quoted.price):
        return None
    if paid.state == "refunded" and order.phase == "refunded" and not sale.launched:
        return "nothing" if sale.service == TOP_UP else "a withdrawal"
    is_credited = paid.state == "settled" and sale.launched and order.is_completed
    return "a top-up" if is_credited and sale.service == TOP_UP else None


def _prepaid_sales(records):
    return [sale for sale in records.sold.values() if sale.payment and sale.payment.prepaid]


def _balance_problems(records):
    moved = Counter()
    for task_id in sorted({*records.sold_transfers, *records.bought_transfers}):
        if (ending := _how_transfer_ended(records, task_id)) is None:
            yield f"the two nodes do not agree on what {task_id} has moved"
        elif ending != "nothing":
            moved[ending] += records.sold_transfers[task_id].payment.price.units
    used = sum(sale.price.units for sale in _prepaid_sales(records) if sale.task_id in records.held)
    paid_in, withdrawn = moved["a top-up"], moved["a withdrawal"]
    if paid_in - withdrawn != used:
        yield f"{paid_in} was paid in and {withdrawn} withdrawn, and prepaid results cost {used}"
    for account in records.accounts:
        if not account.is_empty:
            yield f"the account of the {account.key.role} is not empty: {account}"


def problems(records):
    yield from _balance_problems(records)
    for task_id in sorted({*records.runs, *records.sold, *records.bought, *records.prompts}):
        sale = records.sold.get(task_id)
        if records.runs[task_id] > 1:
            yield f"{task_id} ran {records.runs[task_id]} times"
        if not _is_paid(records, task_id):
            yield f"{task_id} ran {records.runs[task_id]} time(s), and the sides share no payment"
        elif _how_payment_ended(records, task_id) is None:
            yield f"the payment for {task_id} ended as neither a result nor a refund"
        elif records.reported[task_id] not in (sale.outcome.state, sale.payment.state):
            yield f"`buy` said that {task_id} was {records.reported[task_id]}, unlike the seller"
    if records.earned != records.spent:
        yield f"the seller earned {records.earned}, and the buyer spent {records.spent}"
    worth = sum(records.bought[task_id].quoted.price.units for task_id in records.held)
    if records.spent != worth:
        yield f"the buyer spent {records.spent}, and holds results that cost {worth}"


def statistics(records):
    ends = Counter(
        _how_payment_ended(records, task_id)
        for task_id in records.sold
        if _is_paid(records, task_id)
    )
    notes = Counter(note for sale in records.sold.values() for _, note in sale.history)
    transfers = Counter(_how_transfer_ended(records, each) for each in records.bought_transfers)
    prepaid_sales = _prepaid_sales(records)
    return {
        "purchases": len(records.bought),
        "purchases that a prepaid balance paid": len(prepaid_sales),
        "refunds to the balance": sum(sale.payment.state == "refunded" for sale in prepaid_sales),
        "top-ups": transfers["a top-up"],
        "withdrawals": transfers["a withdrawal"],
        "runs, as the tasks counted them": records.runs.total(),
        "tasks that ran twice": sum(times > 1 for times in records.runs.values()),
        "tasks that ran unpaid": sum(not _is_paid(records, task_id) for task_id in records.runs),
        "paid and not started at a kill": notes["not started when the daemon stopped"],
        **{f"payments that ended as {end}": ends[end] for end in ("a result", "a refund")},
        "refunds at the deadline": notes["unresolved at its deadline; refund owed"],
        "results that the buyer downloaded": sum(
            order.download == "kept" for order in records.bought.values()
        ),
        "earned by the seller": records.earned,
        "spent by the buyer": records.spent,
    }
