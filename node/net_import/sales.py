"""Converts Net's task records, launches and payments to admissions, without I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tallynode.journal.admissions import Admission, Key, Phase, Terms
from tallynode.journal.values import NEVER, SECOND, Owner
from tallynode.node.net_import.formats import LaunchRecord, TaskRecord
from tallynode.node.net_import.receipts import NetPayment, why_not_paid
from tallynode.node.net_import.stores import Location, NetStore
from tallynode.node.provider.lifecycle import indexed
from tallynode.wire import json_codec
from tallynode.wire.a2a import hashes
from tallynode.wire.a2a.documents import ADMISSION_REVOKED, OUTCOME_UNKNOWN, State
from tallynode.wire.payments.signing import digest

_UNKNOWN = "unknown"  # For a service or revision that Net no longer has on record.
_RETENTION_SECS = 86400  # For an admission that stands only for a payment, once it is resolved.


def fingerprint(*records: object) -> str:
    """Return a digest by which a later import recognizes records that were already imported."""
    return digest(json_codec.canonical(records))


def _purchase_hash(record: TaskRecord | LaunchRecord) -> str:
    return hashes.purchase_hash(record.admission_id or "", record.commitment)


def _paid_at(receipt: NetPayment) -> int:
    return receipt.payment.paid_at if receipt.payment else 0


def _revoked(why: str) -> dict[str, Any]:
    """Return the fields of a revoked admission, which waits in the unresolved queue.

    Such a task is never launched, settled or refunded automatically.
    """
    outcome = State("interrupted", detail=ADMISSION_REVOKED)
    return {"phase": Phase.REVOKED, "outcome": outcome, "log": f"Imported from Net: {why}."}


def _unique(records: Iterable[tuple[Location, Any]]) -> dict[Key, tuple[Location, Any]]:
    found: dict[Key, tuple[Location, Any]] = {}
    for location, record in records:
        if (key := (record.owner.to_owner(), record.task_id)) in found:
            raise location.refusal(f"repeats the owner and task id of {found[key][0].record}")
        found[key] = location, record
    return found


class SalesConverter:
    """Makes admissions from Net's admission journal, and assigns each payment to exactly one.

    A payment goes to the admission of the task that it bought. A payment that matches no task gets
    an admission of its own, so that the operator can refund it.
    """

    def __init__(
        self, served: Mapping[tuple[str, str], Terms], receipts: list[NetPayment], now: int
    ) -> None:
        self.left_behind = 0  # Counts records with no money owed and no launch to remember.
        self._served = served
        self._now = now
        self._unassigned = {receipt.quote_id: receipt for receipt in receipts}
        self._quoted_for: dict[str | None, list[NetPayment]] = defaultdict(list)
        for receipt in sorted(receipts, key=_paid_at):
            self._quoted_for[receipt.purchase].append(receipt)
        self._task_of: dict[str | None, Key] = {}

    def admissions(self, journal: NetStore | None) -> Iterator[tuple[Location, Admission]]:
        if journal is not None:
            rows = _unique(journal.rows("records", TaskRecord))
            ledger = _unique(journal.rows("ledger", LaunchRecord))
            taken = {*rows, *ledger}
            for key, (location, row) in rows.items():
                launch = ledger.pop(key, (location, None))[1]
                yield from ((location, admission) for admission in self._from_row(row, key, launch))
            for location, launch in ledger.values():
                yield location, self._from_launch(launch)
            for location, row in journal.rows("detached", TaskRecord):
                key = row.owner.to_owner(), row.task_id
                if key in taken:
                    key = key[0], f"{row.task_id}#detached-{row.generation}"
                taken.add(key)
                yield from (
                    (location, admission)
                    for admission in self._from_row(row, key, None, detached=True)
                )
        for receipt in self._unassigned.values():
            if receipt.spent and receipt.service is None and receipt.doubt is None:
                self.left_behind += 1
            else:
                yield receipt.location, self._from_receipt(receipt)

    def _candidates(
        self, record: TaskRecord | LaunchRecord, key: Key, quote_id: str | None
    ) -> list[NetPayment]:
        """Return the unassigned payments that may belong to a task, the most likely first.

        The payment that Net redeemed comes first. The others follow newest first, because a
        requester keeps only its latest proof of payment.
        """
        self._task_of[purchase := _purchase_hash(record)] = key
        found = [
            receipt
            for receipt in reversed(self._quoted_for[purchase])
            if receipt.quote_id in self._unassigned
        ]
        if (named := self._unassigned.get(quote_id or "")) and named.purchase is None:
            found.append(named)
        return sorted(
            found, key=lambda receipt: (receipt.quote_id != quote_id, receipt.doubt is not None)
        )

    def _take(self, receipt: NetPayment | None) -> NetPayment | None:
        return receipt and self._unassigned.pop(receipt.quote_id)

    def _take_redeemed(
        self, record: TaskRecord | LaunchRecord, key: Key, quote_id: str | None
    ) -> NetPayment | None:
        """Take the payment of a task that has run or ended. A doubtful payment stays unassigned."""
        found = self._candidates(record, key, quote_id)
        return self._take(
            next(
                (
                    receipt
                    for receipt in found
                    if receipt.quote_id == quote_id and not receipt.doubt
                ),
                None,
            )
        )

    def _admission(
        self, key: Key, source: object, receipt: NetPayment | None, **fields: Any
    ) -> Admission:
        payment = receipt.payment if receipt else None
        since, net_state = fields.pop("net_history")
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
                # The time of the import, so that no result expires while the node is stopped.
                updated_at=self._now,
                imported=fingerprint(
                    source, payment and payment.quote_id, receipt and receipt.doubt
                ),
                history=((since, f"{net_state} under Net"), (self._now, "imported")),
                **(defaults | fields),
            )
        )

    def _from_row(
        self, row: TaskRecord, key: Key, launch: LaunchRecord | None, *, detached: bool = False
    ) -> Iterator[Admission]:
        state, terms = row.state, self._served.get((row.service_id, row.revision))
        if terms is not None and hashes.commitment(terms.offer, row.brief) != row.commitment:
            terms = None
        ran = launch is not None or state.admission == "launched"
        if ran or state.admission == "terminal":
            receipt = self._take_redeemed(row, key, launch.quote_id if launch else state.quote_id)
            fields = _ended(state.state) | {"launched": ran, "launched_by_net": ran}
        else:
            found = self._candidates(row, key, state.quote_id)
            if found or state.admission != "reserved":
                receipt, fields = self._not_yet_run(
                    row, found, None if detached else terms, detached
                )
            elif terms and row.admission_id and not detached and self._is_retained(row, terms):
                receipt, fields = None, _open(Phase.RESERVED, row, terms, row.updated_at * SECOND)
            else:
                self.left_behind += 1
                return
        if terms is not None:
            paid = receipt and receipt.payment and receipt.payment.price
            fields["price"] = paid if paid in terms.prices else terms.price
        yield self._admission(
            key,
            (row, launch),
            receipt,
            net_history=(row.updated_at * SECOND, state.admission),
            service=row.service_id,
            revision=row.revision,
            admission_id=row.admission_id or "",
            commitment=row.commitment,
            brief=row.brief,
            retention_secs=row.retention_secs,
            **fields,
        )

    def _is_retained(self, row: TaskRecord, terms: Terms) -> bool:
        return (row.updated_at + terms.offer.reservation_retention_secs) * SECOND > self._now

    def _not_yet_run(
        self, row: TaskRecord, found: list[NetPayment], terms: Terms | None, detached: bool
    ) -> tuple[NetPayment | None, dict[str, Any]]:
        """Return the payment and the fields of a task that has not run, but may have been paid."""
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
            objections = [why_not_paid(receipt, terms, _purchase_hash(row)) for receipt in found]
            if None in objections:
                paid = _open(Phase.PAID, row, terms, self._now)
                return self._take(found[objections.index(None)]), paid
            return self._take(first), _revoked(objections[0] or "")
        return self._take(first), _revoked(
            f"{why}; {first.doubt}" if first and first.doubt else why
        )

    def _from_launch(self, launch: LaunchRecord) -> Admission:
        key = launch.owner.to_owner(), launch.task_id
        receipt = self._take_redeemed(launch, key, launch.quote_id)
        return self._admission(
            key,
            launch,
            receipt,
            net_history=(launch.launched_at * SECOND, "launched"),
            service=(receipt and receipt.service) or _UNKNOWN,
            revision=_UNKNOWN,
            admission_id=launch.admission_id or "",
            commitment=launch.commitment,
            retention_secs=0,
            phase=Phase.RETIRED,
            launched=True,
            launched_by_net=True,
        )

    def _from_receipt(self, receipt: NetPayment) -> Admission:
        if (task := self._task_of.get(receipt.purchase)) is None:
            why = "this payment is for no task that Net has on record"
        else:
            why = f"this is a further or doubtful payment for task {task[1]!r} of {task[0]}"
        return self._admission(
            (Owner("entity", receipt.payer), f"payment:{receipt.quote_id}"),
            receipt.purchase,
            receipt,
            net_history=(receipt.payment.paid_at if receipt.payment else self._now, "paid"),
            service=receipt.service or _UNKNOWN,
            revision=_UNKNOWN,
            admission_id=receipt.quote_id,
            commitment="",
            retention_secs=_RETENTION_SECS,
            **_revoked(f"{why}; {receipt.doubt}" if receipt.doubt else why),
        )


def _open(phase: Phase, row: TaskRecord, terms: Terms, kept_from: int) -> dict[str, Any]:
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
