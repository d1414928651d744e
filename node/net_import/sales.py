"""Net's admissions, launches and payments as our admissions. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tallynode.journal.sales import Admission, Key, Phase, Terms
from tallynode.journal.values import NEVER, SECOND, Owner
from tallynode.node.net_import.formats import Launch, Row
from tallynode.node.net_import.receipts import Receipt, objection
from tallynode.node.net_import.stores import Place, Store
from tallynode.node.provider.lifecycle import indexed
from tallynode.wire import json_codec
from tallynode.wire.a2a import hashes
from tallynode.wire.a2a.documents import ADMISSION_REVOKED, OUTCOME_UNKNOWN, State
from tallynode.wire.payments.signing import digest

_UNKNOWN = "unknown"  # For a service or revision that Net no longer has on record.
_RETENTION_SECS = 86400  # Of an entry that is only a payment, once it is settled.


def fingerprint(*records: object) -> str:
    """Tells a record that was imported before from another one under the same key."""
    return digest(json_codec.canonical(records))


def _purchase(it: Row | Launch) -> str:
    return hashes.purchase_hash(it.admission_id or "", it.commitment)


def _barred(why: str) -> dict[str, Any]:
    """Queued for the operator. Nothing launches, settles or refunds it by itself."""
    outcome = State("interrupted", detail=ADMISSION_REVOKED)
    return {"phase": Phase.REVOKED, "outcome": outcome, "log": f"Imported from Net: {why}."}


def _unique(records: Iterable[tuple[Place, Any]]) -> dict[Key, tuple[Place, Any]]:
    found: dict[Key, tuple[Place, Any]] = {}
    for place, it in records:
        if (key := (it.owner.ours, it.task_id)) in found:
            raise place.refusal(f"repeats the owner and task id of {found[key][0].record}")
        found[key] = place, it
    return found


class Sales:
    """Each payment goes to one admission: that of its task if it can, else one of its own."""

    def __init__(
        self, served: Mapping[tuple[str, str], Terms], receipts: list[Receipt], now: int
    ) -> None:
        self.left_behind = 0  # Records with no money owed and no launch to remember.
        self._served = served
        self._now = now
        self._unplaced = {it.quote_id: it for it in receipts}
        self._quoted_for: dict[str | None, list[Receipt]] = defaultdict(list)
        for it in sorted(receipts, key=lambda it: it.payment.paid_at if it.payment else 0):
            self._quoted_for[it.purchase].append(it)
        self._task_of: dict[str | None, Key] = {}

    def admissions(self, journal: Store | None) -> Iterator[tuple[Place, Admission]]:
        if journal is not None:
            rows = _unique(journal.rows("records", Row))
            ledger = _unique(journal.rows("ledger", Launch))
            taken = {*rows, *ledger}
            for key, (place, row) in rows.items():
                launch = ledger.pop(key, (place, None))[1]
                yield from ((place, it) for it in self._of_row(row, key, launch))
            for place, launch in ledger.values():
                yield place, self._of_launch(launch)
            for place, row in journal.rows("detached", Row):
                key = row.owner.ours, row.task_id
                if key in taken:
                    key = key[0], f"{row.task_id}#detached-{row.generation}"
                taken.add(key)
                yield from ((place, it) for it in self._of_row(row, key, None, detached=True))
        for receipt in self._unplaced.values():
            if receipt.spent and receipt.service is None and receipt.doubt is None:
                self.left_behind += 1
            else:
                yield receipt.place, self._of_receipt(receipt)

    def _candidates(self, it: Row | Launch, key: Key, quote_id: str | None) -> list[Receipt]:
        """The one that Net redeemed, then the newest: a buyer keeps only its last proof."""
        self._task_of[purchase := _purchase(it)] = key
        found = [r for r in reversed(self._quoted_for[purchase]) if r.quote_id in self._unplaced]
        if (named := self._unplaced.get(quote_id or "")) and named.purchase is None:
            found.append(named)
        return sorted(found, key=lambda r: (r.quote_id != quote_id, r.doubt is not None))

    def _take(self, receipt: Receipt | None) -> Receipt | None:
        return receipt and self._unplaced.pop(receipt.quote_id)

    def _spent_on(self, it: Row | Launch, key: Key, quote_id: str | None) -> Receipt | None:
        """The payment for work that is over. One in doubt is left to be queued."""
        found = self._candidates(it, key, quote_id)
        return self._take(next((r for r in found if r.quote_id == quote_id and not r.doubt), None))

    def _made(self, key: Key, source: object, receipt: Receipt | None, **fields: Any) -> Admission:
        payment = receipt.payment if receipt else None
        since, was = fields.pop("was")
        defaults: dict[str, Any] = {
            "price": payment and payment.price,
            "brief": None,
            "terms": None,
        }
        return indexed(
            Admission(
                owner=key[0],
                task_id=key[1],
                payment=payment,
                updated_at=self._now,  # So a result's retention does not run out during the move.
                imported=fingerprint(
                    source, payment and payment.quote_id, receipt and receipt.doubt
                ),
                history=((since, f"{was} under Net"), (self._now, "imported")),
                **(defaults | fields),
            )
        )

    def _of_row(
        self, row: Row, key: Key, launch: Launch | None, *, detached: bool = False
    ) -> Iterator[Admission]:
        state, terms = row.state, self._served.get((row.service_id, row.revision))
        if terms is not None and hashes.commitment(terms.offer, row.brief) != row.commitment:
            terms = None
        ran = launch is not None or state.admission == "launched"
        if ran or state.admission == "terminal":
            receipt = self._spent_on(row, key, launch.quote_id if launch else state.quote_id)
            fields = _ended(state.state) | {"launched": ran, "launched_by_net": ran}
        else:
            found = self._candidates(row, key, state.quote_id)
            if found or state.admission != "reserved":
                receipt, fields = self._waiting(row, found, None if detached else terms, detached)
            elif terms and row.admission_id and not detached and self._is_kept(row, terms):
                receipt, fields = None, _open(Phase.RESERVED, row, terms, row.updated_at * SECOND)
            else:
                self.left_behind += 1
                return
        if terms is not None:
            paid = receipt and receipt.payment and receipt.payment.price
            fields["price"] = paid if paid in terms.prices else terms.price
        yield self._made(
            key,
            (row, launch),
            receipt,
            was=(row.updated_at * SECOND, state.admission),
            service=row.service_id,
            revision=row.revision,
            admission_id=row.admission_id or "",
            commitment=row.commitment,
            brief=row.brief,
            retention_secs=row.retention_secs,
            **fields,
        )

    def _is_kept(self, row: Row, terms: Terms) -> bool:
        return (row.updated_at + terms.offer.reservation_retention_secs) * SECOND > self._now

    def _waiting(
        self, row: Row, found: list[Receipt], terms: Terms | None, detached: bool
    ) -> tuple[Receipt | None, dict[str, Any]]:
        """A task that has not run, and for which there is money or a claim of it."""
        first = found[0] if found else None
        if row.state.admission == "reconcile":
            why = f"Net revoked it ({row.state.reason[:200]})"
        elif detached:
            why = "Net had dropped its reservation"
        elif first is None or row.state.quote_id not in (None, first.quote_id):
            first, why = None, "Net held it as paid, and the record of that payment is gone"
        elif terms is None:
            why = "no service in node.toml has the offer that it was paid under"
        else:
            verdicts = [objection(it, terms, _purchase(row)) for it in found]
            if None in verdicts:
                paid = _open(Phase.PAID, row, terms, self._now)
                return self._take(found[verdicts.index(None)]), paid
            return self._take(first), _barred(verdicts[0] or "")
        return self._take(first), _barred(f"{why}; {first.doubt}" if first and first.doubt else why)

    def _of_launch(self, launch: Launch) -> Admission:
        key = launch.owner.ours, launch.task_id
        receipt = self._spent_on(launch, key, launch.quote_id)
        return self._made(
            key,
            launch,
            receipt,
            was=(launch.launched_at * SECOND, "launched"),
            service=(receipt and receipt.service) or _UNKNOWN,
            revision=_UNKNOWN,
            admission_id=launch.admission_id or "",
            commitment=launch.commitment,
            retention_secs=0,
            phase=Phase.RETIRED,
            launched=True,
            launched_by_net=True,
        )

    def _of_receipt(self, it: Receipt) -> Admission:
        if (task := self._task_of.get(it.purchase)) is None:
            why = "this payment is for no task that Net has on record"
        else:
            why = f"this is a further or doubtful payment for task {task[1]!r} of {task[0]}"
        return self._made(
            (Owner("entity", it.payer), f"payment:{it.quote_id}"),
            it.purchase,
            it,
            was=(it.payment.paid_at if it.payment else self._now, "paid"),
            service=it.service or _UNKNOWN,
            revision=_UNKNOWN,
            admission_id=it.quote_id,
            commitment="",
            retention_secs=_RETENTION_SECS,
            **_barred(f"{why}; {it.doubt}" if it.doubt else why),
        )


def _open(phase: Phase, row: Row, terms: Terms, kept_from: int) -> dict[str, Any]:
    return {
        "phase": phase,
        "terms": terms,
        "expires_at": min(row.state.expires_at * SECOND, NEVER),
        "kept_until": min(kept_from + terms.offer.reservation_retention_secs * SECOND, NEVER),
    }


def _ended(outcome: State | None) -> dict[str, Any]:
    if outcome is None:
        return {"phase": Phase.INTERRUPTED, "outcome": State("interrupted", detail=OUTCOME_UNKNOWN)}
    if not outcome.ended:  # Net lets an operator close a task with any state at all.
        outcome = State("failed", error=f"closed under Net as {outcome.state}")
    return {"phase": Phase.FINISHED, "outcome": outcome}
