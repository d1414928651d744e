"""What a provider's operator can do to a task. Each act stays in the task's history."""

import logging

import trio

from tallynode.journal import payouts
from tallynode.journal.admissions import Admission, Key
from tallynode.node.provider import events as on
from tallynode.node.provider.results import fits_status
from tallynode.node.provider.store import AdmissionStore, Transaction, no_such_task
from tallynode.node.settlement.resolution import Finding, undecided
from tallynode.node.settlement.transfers import Transfers
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State

log = logging.getLogger(__name__)

REFUND_WAIT_SECS = 15


class Operator:
    def __init__(self, book: AdmissionStore, transfers: Transfers) -> None:
        self._book = book
        self._transfers = transfers

    def require(self, key: Key) -> Admission:
        if (admission := self._book.get(key)) is None:
            raise no_such_task(key)
        return admission

    async def resolve(self, key: Key, outcome: State) -> Admission:
        def decide(draft: Transaction) -> Admission:
            it = draft.require(key)
            if it.brief is not None and not fits_status(it.brief, outcome):
                raise Refused("too_long", "the text is too long for a status reply; shorten it")
            return draft.apply(it, on.Resolve(outcome))

        return self._logged(await self._book.change(decide), "resolved")

    async def refund(self, key: Key) -> Admission:
        """Waits a little for the refund to be confirmed. If it is not, it stays owed and queued."""
        owed = self._logged(await self._book.apply(key, on.Refund()), "refunded")
        if owed.payment is not None:
            self._transfers.wake(owed.payment.quote_id)
            with trio.move_on_after(REFUND_WAIT_SECS):
                await self._transfers.finished(owed.payment.quote_id, "refund_owed")
        return self.require(key)

    async def decide_payment(
        self, key: Key, finding: Finding, transaction: str | None
    ) -> Admission:
        def decide(draft: Transaction) -> Admission:
            it = draft.require(key)
            payment = undecided(it, finding, transaction, draft.now)
            draft.call_after_commit(lambda: self._transfers.wake(payment.quote_id))
            it = draft.apply(it, on.Progressed(f"operator: found it {finding}", payment))
            if transaction is None:
                return draft.apply(it, on.Declined("it was not paid"))
            if finding == "paid":  # So that no later payload can claim it too.
                payouts.credit(draft.db, payment.price.network, transaction)
            return draft.apply(it, self._transfers.verdict(payment, transaction))

        return self._logged(await self._book.change(decide), "decided the payment of")

    async def forget(self, key: Key) -> Admission:
        return self._logged(await self._book.apply(key, on.Forget()), "forgot")

    def _logged(self, admission: Admission, act: str) -> Admission:
        log.info("task %r of %s: the operator %s it", admission.task_id, admission.owner, act)
        return admission
