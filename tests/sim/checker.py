"""Checks the invariants from its own records, and shares no rule with the code under test."""

import base64
import json
from collections import Counter, defaultdict

import msgpack
import trio
from attrs import Factory, define
from blake3 import blake3

from tests.sim import prepaid_checks, task_calls
from tests.sim.fairness import Fairness
from tests.sim.rows import TOP_UP, WITHDRAWAL
from tests.sim.work import Work

PREPARE, SUBMIT = "net.a2a.prepare", "net.a2a.task"
STATUS, CANCEL = "net.a2a.status", "net.a2a.cancel"
PAY, NOTE = "net.payments.pay.v1", "tally.refund.note"
SETTLED_AT_ONCE = "at once"  # The transaction of a payment that its own commit has settled.
DAY_NS = 86_400 * 10**9
_WORK_DONE = ("completed", "failed", "cancelled")
_RESERVING = ("reserved", "settling", "paid")


@define(eq=False)
class Trade:
    """All that was seen of one task id between one seller and one buyer."""

    seller: str
    buyer: str
    task_id: str
    service: str | None = None  # This is known once either node has a record on disk.
    payments: dict = Factory(dict)  # Quote id: the bytes of the pay call.
    proofs: set = Factory(set)  # The quote ids that submits named.
    voucher: str | None = None  # The id of a voucher that was sent, until its buyer lets it go.
    charge: str | None = None  # A quote id, or the id of a voucher.
    is_debited: bool = False  # Its charge came out of a prepaid balance.
    refund_asked: bool = False
    metered: bool = False
    remainder_asked: bool = False  # Its refund is only the part of the price that it did not use.
    job: object = None
    outlives: bool = False  # Its work goes on outside the seller's daemon.
    refunds_failure: bool = False
    ending: str | None = None
    cancel_asked: bool = False
    replies: set = Factory(set)  # The replies that its buyer has tried to send.
    unanswered_at: float | None = None  # When its open question may expire.
    left_unanswered: bool = False
    by_hand: bool = False  # Its order may have been begun by `order prepare`, and not by `buy`.
    submitted_raw: bool = False  # Its buyer sent a submit of which its order knows nothing.
    by_operator: set = Factory(set)
    decisions: int = 0  # How often its seller's operator resolved it or deleted its result.
    told: str | None = None  # The outcome with which its seller finished the sale.
    finished_at: int | None = None  # By its seller's clock.
    collected: bool = False  # The result has been on its buyer's disk.
    lapsed: bool = False  # The result was retired unread, after the promised time.

    @property
    def is_transfer(self):
        """Whether it moves money into or out of a prepaid balance, and runs no task."""
        return self.service in (TOP_UP, WITHDRAWAL)

    def __str__(self):
        return f"{self.task_id} from {self.seller} to {self.buyer}"


def _unwrap(body):
    return json.loads(bytes(json.loads(body)))


def _pay_call(body):
    call = json.loads(body)
    return json.loads(base64.b64decode(call["quote_b64"])), base64.b64decode(call["payload_b64"])


def _refs(trade):
    """Return the two ways in which a seller may name the result of a task that has run."""
    result = Work.of(trade.job.prompt).result
    return result.decode(), f"blob:{blake3(result).hexdigest()}"


class Checker:
    def __init__(self, sim):
        self.trades = {}
        self.fairness = Fairness(sim, self)
        self.prepaid = prepaid_checks.PrepaidChecks(sim, self)
        self._sim = sim
        self._ledger = sim.ledger
        self._reservations = {}  # Purchase hash: the trade, admission id and prompt.
        self._quotes = {}  # Quote id: its purchase hash.
        self._prices = {}  # Admission id: the price on offer when it was made.
        self._catalogs = defaultdict(list)  # Host: [(since when, services)].

    def trade(self, seller, buyer, task_id):
        key = seller, buyer, task_id
        return self.trades.get(key) or self.trades.setdefault(key, Trade(*key))

    def trade_of(self, host, job):
        return self.trade(host.name, Work.of(job.prompt).buyer, job.task_id)

    def sale(self, trade):
        return self._sim.hosts[trade.seller].rows.sales.get((trade.buyer, trade.task_id))

    def order(self, trade):
        return self._sim.hosts[trade.buyer].rows.orders.get((trade.seller, trade.task_id))

    def require(self, holds, invariant, subject, otherwise):
        if not holds:
            self._sim.fail(invariant, f"{subject}: {otherwise}")

    def configured(self, host):
        self._catalogs[host.name].append((trio.current_time(), host.config.services))

    # What the launcher sees.

    def launched(self, host, job, loaded_at=None):
        """A program begins a job. `loaded_at` is when a worker process loaded its code."""
        trade = self.trade_of(host, job)
        self._sim.note(host, "task", "launched", trade)
        self.require(trade.job is None, "Once", trade, "launched a second time")
        sale = self.sale(trade)
        claimed = sale and sale.launched and sale.body["admission_id"] == job.id
        self.require(claimed, "Durable", trade, "launched with no claim on disk")
        trade.job, trade.ending = job, None
        if loaded_at is not None:
            is_new = loaded_at >= self._offered_since(host, job)
            self.require(is_new, "Deploys", trade, "its worker is older than its revision")
        if price := self._prices.get(job.id):
            self._require_paid(trade, job, price)
        service = self.limits(host, job.service)
        trade.refunds_failure = service.refund_on_failure
        running = sum(
            (trade.seller, trade.job.service, trade.ending) == (host.name, job.service, None)
            for trade in self.trades.values()
            if trade.job
        )
        self.require(running <= service.max_in_flight, "Capacity", trade, f"{running} run at once")
        return trade

    def _offered_since(self, host, job):
        return min(
            since
            for since, services in self._catalogs[host.name]
            for service in services
            if (service.id, service.revision) == (job.service, job.revision)
        )

    def _require_paid(self, trade, job, price):
        paid = self._ledger.charged.get(trade.charge)
        self.require(paid == price, "Paid", trade, f"launched at {price} with {paid} paid")
        self.require(not trade.refund_asked, "Paid", trade, "launched after its refund began")
        if paid:
            bound = self._reservations[self._quotes[trade.charge]] == (trade, job.id, job.prompt)
            self.require(bound, "Paid", trade, "its payment is for another reservation or brief")
            self.require(trade.charge in trade.proofs, "Paid", trade, "launched with no proof")

    def ended(self, host, trade, ending):
        trade.ending = ending
        self._sim.note(host, "task", ending, trade)
        if ending in ("cancelled", "withdrawn"):
            if trade.unanswered_at is not None and trio.current_time() >= trade.unanswered_at:
                trade.left_unanswered = True
                self._sim.note(host, "question", "expired", trade)
            is_owners = trade.cancel_asked or trade.left_unanswered
            self.require(is_owners, "Owned", trade, "cancelled, and not by its owner")
        elif ending == "killed":
            self.fairness.task_killed(host, trade)

    # What the settler sees.

    def _paid_trade(self, quote_id):
        return self._reservations[self._quotes[quote_id]][0]

    def settling(self, host, payment):
        trade = self._paid_trade(payment.quote_id)
        sale = self.sale(trade)
        stored = sale and sale.quote_id == payment.quote_id
        self.require(stored, "Durable", trade, "settled with no payment on disk")

    def charged(self, host, quote_id):
        trade = self._paid_trade(quote_id)
        self._sim.note(host, "ledger", "charge", f"{quote_id[:8]} for {trade}")
        self.require(trade.charge is None, "One charge", trade, "charged a second time")
        trade.charge = quote_id
        task_calls.check_purchase(self._sim, trade)
        offered = self._prices[self._reservations[self._quotes[quote_id]][1]]
        amount = self._ledger.charged[quote_id]
        self.require(amount == offered, "Paid", trade, f"charged {amount}, offered at {offered}")
        self._account_for_sale(trade)
        if self.order(trade) or trade.service != WITHDRAWAL:  # A seller may return money unasked.
            self._account_for_order(trade)

    def debited(self, host, trade, sale):
        """A prepaid balance has paid, on a voucher that is the quote, the payment and the proof."""
        debit, prompt = sale.quote_id, sale.body["brief"]["prompt"]
        self._quotes[debit] = debit
        self._reservations[debit] = trade, sale.body["admission_id"], prompt
        trade.proofs.add(debit)
        self._ledger.charged[debit] = int(sale.amount)
        self.charged(host, debit)

    def unused(self, trade):
        """Return the part of a metered price that the task's worker said it did not use."""
        used = Work.of(trade.job.prompt).charge if trade.metered and trade.job else None
        return 0 if used is None else max(0, self._ledger.charged.get(trade.charge, 0) - used)

    def returned(self, host, quote_id, amount):
        if self._paid_trade(quote_id).remainder_asked:
            self._ledger.remainders[quote_id] = amount
            self._sim.note(host, "ledger", "remainder", quote_id[:8])
        else:
            self._ledger.refunded.add(quote_id)
            self._sim.note(host, "ledger", "refund", quote_id[:8])

    def refunding(self, host, quote_id, amount):
        trade = self._paid_trade(quote_id)
        trade.refund_asked = True
        owed = self.sale(trade).money in ("refund_owed", "refunded")
        self.require(owed, "Durable", trade, "refunded with no debt on disk")
        if host.rows.payment(quote_id).get("refund_amount") is not None:
            trade.remainder_asked = True
            exact = amount == self.unused(trade) and trade.ending in _WORK_DONE
            self.require(exact, "Accounted", trade, f"{amount} is not what it left unused")
            return
        whole = amount == self._ledger.charged.get(quote_id)
        self.require(whole, "Accounted", trade, "the refund is not what was charged")
        self.require(trade.ending or not trade.job, "Paid", trade, "refunded while it runs")
        is_credited = trade.service == TOP_UP and trade.ending
        self.require(not is_credited, "Balanced", trade, "credited, and also refunded")
        due = (
            "refund" in trade.by_operator
            or not self.sale(trade).launched
            or self.sale(trade).phase == "interrupted"
            or trade.ending in ("not_started", "withdrawn")
            or (trade.ending == "failed" and trade.refunds_failure)
        )
        self.require(due, "Accounted", trade, "refunded for no reason")

    # What is sent.

    def calling(self, host, node_id, service, body, headers):
        peer = self._sim.names[node_id]
        if service == PAY:
            self._paying(host, peer, body)
        elif service == prepaid_checks.SERVICE:
            self.prepaid.calling(host, peer, body)
        elif service == SUBMIT:
            trade = self.trade(peer, host.name, _unwrap(body)["task_id"])
            trade.proofs.add(dict(headers).get("net-payment-quote", b"").decode())
        elif service == CANCEL:
            self.trade(peer, host.name, _unwrap(body)).cancel_asked = True
        elif service == NOTE:
            trade = self.trade(host.name, peer, msgpack.unpackb(body)["task_id"])
            sent = self._ledger.has_returned(trade.charge)
            self.require(sent, "Accounted", trade, "a note tells of a refund that was not made")
            stored = self.sale(trade).money == "refunded"
            self.require(stored, "Durable", trade, "a note left before it was on disk")

    def live_payments(self, trade):
        """Return the quote ids of the payments that have moved money, or still may."""
        return [
            quote_id
            for quote_id in trade.payments
            if f"not_paid {quote_id}" not in trade.by_operator
            and not self._ledger.has_expired(quote_id)
        ]

    def _paying(self, host, seller, body):
        quote, payload = _pay_call(body)
        quote_id = quote["quote_id"]
        self._quotes[quote_id] = quote["input_hash"]
        trade = self._paid_trade(quote_id)
        again = quote_id in trade.payments
        self._sim.note(host, "payment", "sent again" if again else "sent", trade)
        same = trade.payments.setdefault(quote_id, body) == body
        is_alone = len(self.live_payments(trade)) <= 1 and not trade.voucher
        self.require(same and is_alone, "One charge", trade, "a retry sent other bytes")
        order = self.order(trade)
        stored = order and order.quote_id and order.body["quoted"]["payload"] == payload
        exposed = stored and order.phase not in ("prepared", "refused")
        self.require(exposed, "Durable", trade, "a payment left before it was on disk")

    def replying(self, host, service, request, response):
        peer = self._sim.names[request.peer]
        if service == prepaid_checks.SERVICE:
            self.prepaid.replying(host, request, response)
        elif response.status != 0:
            for _, value in response.headers:
                self._sim.note(host, "submit denied", json.loads(value)["reason"], peer)
        elif service in (PREPARE, SUBMIT):
            brief, reply = _unwrap(request.body), _unwrap(response.body)
            trade = self.trade(host.name, peer, brief["task_id"])
            (self._prepared if service == PREPARE else self._submitted)(host, trade, brief, reply)
        elif service == PAY:
            verdict, quote_id = json.loads(response.body), _pay_call(request.body)[0]["quote_id"]
            trade = self._paid_trade(quote_id)
            self._sim.note(host, "pay reply", verdict.get("reason", verdict["status"]), trade)
            if verdict["status"] == "served":
                self.require(trade.charge == quote_id, "Paid", trade, "served with no charge")
                stored = self.sale(trade).money not in (None, "settling")
                self.require(stored, "Durable", trade, "served before it was on disk")
        elif service == STATUS and (record := _unwrap(response.body)):
            trade = self.trade(host.name, peer, _unwrap(request.body))
            sale, state = self.sale(trade), record["state"]["state"]
            owner = self._owner_of(record["brief"])
            self.require(owner == peer, "Owned", trade, f"shown the task of {owner}")
            stored = sale and (sale.body["outcome"] or {"state": sale.phase})["state"]
            self.require(state == stored, "Durable", trade, f"told {state}; on disk, {stored}")
        elif service == NOTE:
            trade = self.trade(peer, host.name, msgpack.unpackb(request.body)["task_id"])
            order = self.order(trade)
            stored = order and (
                order.phase == "refunded" or order.body.get("refund_claim") or order.remainder
            )
            self.require(stored, "Durable", trade, "a note was acknowledged and is not on disk")

    def _prepared(self, host, trade, brief, reply):
        self._sim.note(host, "prepare reply", reply["reply"], trade)
        if reply["reply"] == "reservation":
            admission_id = reply["admission_id"]
            self._reservations[reply["purchase_hash"]] = trade, admission_id, brief["prompt"]
            stored = admission_id in self._prices
            self.require(stored, "Durable", trade, "reserved before it was on disk")

    def _submitted(self, host, trade, brief, ack):
        answer = "accepted" if ack["accepted"] else " ".join(ack["reason"].split('"')[::2])[:44]
        self._sim.note(host, "submit reply", answer, trade)
        if ack["accepted"]:
            sale = self.sale(trade)
            self.require(sale and sale.launched, "Durable", trade, "accepted with no claim on disk")

    def answered(self, host, service, response):
        if service == STATUS and response.status == 0 and (record := _unwrap(response.body)):
            owner = self._owner_of(record["brief"])
            self.require(owner == host.name, "Owned", host.name, f"saw a task of {owner}")

    def _owner_of(self, brief):
        if brief.get("service") not in (TOP_UP, WITHDRAWAL):
            return Work.of(brief["prompt"]).buyer
        return next(  # The task id of a top-up or a withdrawal is random.
            trade.buyer
            for trade in self.trades.values()
            if trade.task_id == brief["task_id"] and trade.is_transfer
        )

    def bought(self, host, trade, order):
        """`buy` has returned this to its user."""
        self._sim.note(host, "buy returns", order.phase.value, trade)
        if order.phase == "finished":
            stored = self.order(trade).phase in ("finished", "refunded")
            self.require(stored, "Durable", trade, "`buy` told of an end that is not on disk")
            if order.quoted and order.state.state == "completed" and not trade.by_operator:
                final = order.charged == order.quoted.price.units - self.unused(trade)
                self.require(
                    final, "Accounted", trade, f"`buy` told of a charge of {order.charged}"
                )

    # What reaches the disk.

    def synced(self, host, config, now_ns):
        """`config` and `now_ns` are those under which the batch was decided."""
        sales, orders = host.rows.refresh()
        for (buyer, task_id), old, new in sales:
            self._sale_changed(host, self.trade(host.name, buyer, task_id), old, new, now_ns)
        for (seller, task_id), old, new in orders:
            trade = self.trade(seller, host.name, task_id)
            if new:
                self._order_changed(host, trade, old, new, config, now_ns, orders)
            else:  # Other work may take the task id of an order whose voucher was refused.
                is_unpaid = old.is_prepaid and not (trade.voucher or self.live_payments(trade))
                self.require(is_unpaid, "Accounted", trade, "its order was deleted")
        self.prepaid.synced(host)

    def _sale_changed(self, host, trade, old, new, now_ns):
        trade.service = (new or old).body["service"]
        if str(old) != str(new):
            self._sim.note(host, "sale", str(new or "dropped"), trade)
        if trade.outlives and new and new.phase == "interrupted":
            self.require(trade.ending == "lost", "Re-attaches", trade, "its outcome could be known")
        replaced = old and (not new or new.body["admission_id"] != old.body["admission_id"])
        if replaced:
            self.require(not old.launched, "Once", trade, "its launch was forgotten")
            lapsed = old.body["kept_until"] <= now_ns
            free_to_go = lapsed or trade.cancel_asked or not old.price
            self.require(free_to_go, "Owned", trade, "released early, and not by its owner")
        if new and (replaced or not old):
            self._prices[new.body["admission_id"]] = new.price
            trade.metered = bool(new.body["terms"] and new.body["terms"]["metered"])
            if trade.is_transfer:
                offered = trade.service == WITHDRAWAL or new.price == int(new.body["revision"])
            else:
                offered = (new.price, trade.metered) in self._prices_lately(host, new.body)
            self.require(offered, "Paid", trade, f"admitted at {new.price}, which is not offered")
        is_renewed = new and (
            replaced or not old or new.body["expires_at"] != old.body["expires_at"]
        )
        if is_renewed and not trade.is_transfer:
            self._require_room(host, trade, new, now_ns)
        is_new_payment = new and new.quote_id and not (old and old.quote_id == new.quote_id)
        payment = host.rows.payment(new.quote_id) if is_new_payment else {}
        if has_moved := payment.get("transaction") == SETTLED_AT_ONCE:
            self._sim.note(host, "payment", "settled at once", trade)
            self._ledger.charged[new.quote_id] = int(new.amount)
        self.prepaid.sale_changed(host, trade, old, new, payment)
        if has_moved:  # This comes second, because the same commit may have credited a top-up.
            self.charged(host, new.quote_id)
        self._account_for_sale(trade)
        self.fairness.sale_changed(host, trade, old, new, now_ns)

    def _prices_lately(self, host, body):
        """A reload may change the terms between a transaction and the end of its sync."""
        oldest = trio.current_time() - 1.5  # Two slow syncs take no longer than 1.5 s.
        for since, services in reversed(self._catalogs[host.name]):
            for service in services:
                if (service.id, service.revision) == (body["service"], body["revision"]):
                    price = service.price  # Every prompt is within its first KiB.
                    yield (price.amount + price.per_kib, price.metered) if price else (None, False)
            if since < oldest:
                return

    def limits(self, host, service_id):
        return next(
            service for service in self._catalogs[host.name][0][1] if service.id == service_id
        )

    def _require_room(self, host, trade, sale, now_ns):
        service, held, unpaid = self.limits(host, sale.body["service"]), 0, 0
        for (buyer, task_id), row in host.rows.sales.items():
            if row.body["service"] != service.id:
                continue
            if row.phase == "running":
                held += self.trade(host.name, buyer, task_id).ending is None
            elif row.phase in _RESERVING and row.body["expires_at"] > now_ns:
                held += 1
                unpaid += row.phase == "reserved" and buyer == trade.buyer
        self.require(held <= service.max_in_flight, "Capacity", trade, f"{held} slots are held")
        within = sale.phase != "reserved" or unpaid <= service.max_reservations_per_peer
        self.require(within, "Capacity", trade, f"its buyer holds {unpaid} reservations")

    def _account_for_sale(self, trade):
        sale = self.sale(trade)
        if sale and sale.money not in (None, "settling"):
            self.require(sale.quote_id == trade.charge, "Paid", trade, "booked with no charge")
        if trade.charge is None:
            return
        if not sale or sale.quote_id != trade.charge:
            self._sim.fail("Accounted", f"{trade}: its seller has no record of the charge")
        elif sale.money == "refunded":
            sent = self._ledger.has_returned(trade.charge)
            self.require(sent, "Accounted", trade, "booked as refunded, which it was not")
        elif sale.queue_from is None:
            worked = trade.ending in _WORK_DONE or sale.phase == "running"
            closed = sale.money == "settled" and (worked or "resolve" in trade.by_operator)
            self.require(closed, "Accounted", trade, f"{sale}: not done, refunded or queued")
            failed = (sale.body["outcome"] or {}).get("state") == "failed"
            owed = failed and trade.refunds_failure and "resolve" not in trade.by_operator
            self.require(not owed, "Accounted", trade, "failed, and not refunded as promised")

    def _order_changed(self, host, trade, old, new, config, now_ns, batch):
        trade.service = trade.service or new.service
        if not old or old.phase != new.phase:
            self._sim.note(host, "order", new.phase, trade)
        if (refusal := new.body["refusal"]) and (not old or old.body["refusal"] != refusal):
            self._sim.note(host, "order refusal", refusal["reason"], f"{trade}: {new}")
        held = Counter()
        for order in host.rows.orders.values():
            if order.day is not None:
                held[order.day] += order.held
        self.require(+held == host.rows.spend, "Spend", host.name, "its totals are not its orders'")
        if new.day is not None and (not old or (old.day, old.quote_id) != (new.day, new.quote_id)):
            (limit,) = config.spend
            recapped = old and old.body["max_price"] != new.body["max_price"]  # In this batch.
            within = new.price <= limit.max_per_task and held[new.day] <= limit.max_per_day
            within &= new.price <= int(new.body["max_price"] or new.price) or recapped
            within |= trade.is_transfer
            self.require(within and new.day == now_ns // DAY_NS, "Spend", trade, "over the limit")
            self.prepaid.payment_began(host, trade, new, limit, batch)
        self.prepaid.order_changed(trade, new)
        self._account_for_order(trade)
        self.fairness.order_changed(host, trade)

    def _account_for_order(self, trade):
        order = self.order(trade)
        if order.phase == "refunded":
            sent = order.quote_id in self._ledger.refunded
            self.require(sent, "Accounted", trade, "its buyer booked a refund that was not made")
            self.require(order.day is None, "Spend", trade, "refunded, and still counted")
            return
        if order.remainder:
            sent = order.remainder == self._ledger.remainders.get(order.quote_id)
            self.require(sent, "Accounted", trade, "its buyer booked a remainder that was not sent")
        state = order.body["state"] or {}
        if state.get("state") == "completed" and trade.is_transfer:
            self.require(
                trade.ending, "Accounted", trade, "its buyer booked what its seller did not"
            )
        elif state.get("state") == "completed":
            done = trade.ending == "completed" and state["result_ref"] in _refs(trade)
            ours = done and trade.job.prompt == order.body["brief"]["prompt"]
            self.require(ours, "Accounted", trade, "its buyer was told of work that was not done")
        elif state.get("state") == "failed":
            failed = trade.ending in ("failed", "not_started") or "resolve" in trade.by_operator
            self.require(
                failed, "Accounted", trade, "its buyer was told of a failure that was none"
            )
        at_stake = [quote_id for quote_id in trade.payments if quote_id not in self._ledger.void]
        for quote_id in filter(None, (*at_stake, trade.voucher)):
            kept = order.quote_id == quote_id and order.day is not None
            self.require(kept, "Accounted", trade, "its buyer let go of money that may have moved")
            sale = self.sale(trade)
            accounted = {
                "submitted": sale and (sale.launched or trade.is_debited),
                "finished": trade.ending or "resolve" in trade.by_operator,
                "closed": "closed" in trade.by_operator,
            }.get(order.phase, order.queue_from is not None)
            self.require(accounted, "Accounted", trade, f"{order}: not done, refunded or queued")
