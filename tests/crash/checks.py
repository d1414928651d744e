"""Comparing the two journals with each other, and with the runs that the tasks recorded."""

from collections import Counter

from attrs import frozen


@frozen(kw_only=True)
class TradeRecords:
    """What each party recorded. The dictionaries and `runs` are keyed by task id."""

    sold: dict
    bought: dict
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


def problems(records):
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
    return {
        "purchases": len(records.bought),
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
