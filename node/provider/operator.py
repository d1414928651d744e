"""What the operator can do to a task that this node sold. Each action stays in its history."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal

import trio

from tallynode.journal import payouts
from tallynode.journal.admissions import Admission, Key, Payment
from tallynode.journal.values import SECOND
from tallynode.node.provider import events as on
from tallynode.node.provider.launch import TaskLauncher, fits_status
from tallynode.node.provider.reattach import record_cancel
from tallynode.node.provider.store import AdmissionStore, Transaction, no_such_task
from tallynode.node.provider.transfers import Transfers, success_event
from tallynode.node.settlement.settler import Settlers
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.identity import Identity
from tallynode.wire.payments.facilitator import MAX_TRANSACTION_BYTES, is_transaction

log = logging.getLogger(__name__)

REFUND_WAIT_SECS = 15

# What the operator has found on the chain about a payment or a refund. `kept` says that a
# refund cannot be sent, so this node keeps the money.
Finding = Literal["paid", "not_paid", "refunded", "kept"]


def _may_still_be_sent(payment: Payment, now: int) -> bool:
    """Whether a refund has met no obstacle yet, or a facilitator may be settling the refund."""
    valid_before = payment.tracking.valid_before if payment.tracking else None
    return payment.doubt is None or (valid_before or 0) > now // SECOND


class Operator:
    """The operator's commands on admissions. Each raises Refused if it does not apply."""

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        tasks: TaskLauncher,
        transfers: Transfers,
        settlers: Settlers,
    ) -> None:
        self._identity = identity
        self._store = store
        self._tasks = tasks
        self._transfers = transfers
        self._settlers = settlers

    def require(self, key: Key) -> Admission:
        if (admission := self._store.get(key)) is None:
            raise no_such_task(key)
        return admission

    async def resolve(self, key: Key, outcome: State) -> Admission:
        """Record how an unresolved task ended. This launches nothing, and keeps the payment."""

        def decide(transaction: Transaction, admission: Admission) -> Admission:
            if admission.brief is not None and not fits_status(admission.brief, outcome):
                raise Refused("too_long", "the text is too long for a status reply; shorten it")
            return transaction.apply(admission, on.Resolve(outcome))

        return await self._act(key, f"resolved the task as {outcome.state}", decide)

    async def refund(self, key: Key, wait_secs: float = REFUND_WAIT_SECS) -> Admission:
        """Return a payment. A refund that is not confirmed after a short wait stays owed."""
        if isinstance(result := (await self.refund_many([key], wait_secs=wait_secs))[key], Refused):
            raise result
        return result

    async def refund_many(
        self,
        keys: Sequence[Key],
        *,
        only_unresolved: bool = False,
        wait_secs: float = REFUND_WAIT_SECS,
    ) -> dict[Key, Admission | Refused]:
        """Do what `refund` does for each task, in one commit. A refusal stops no other refund.

        With `only_unresolved`, a task that has left the unresolved queue meanwhile is refused.
        """

        def owe(transaction: Transaction, key: Key) -> Admission | Refused:
            try:
                admission = transaction.require(key)
                if only_unresolved and admission.queue_from is None:
                    raise Refused("wrong_state", "this task is not unresolved any more")
                return transaction.apply(admission, on.Refund())
            except Refused as refusal:
                return refusal

        results = await self._store.change(
            lambda transaction: {key: owe(transaction, key) for key in dict.fromkeys(keys)}
        )
        owed = {
            key: result.payment
            for key, result in results.items()
            if isinstance(result, Admission) and result.payment is not None
        }
        for (owner, task_id), payment in owed.items():
            log.info("task %r of %s: the operator asked for a refund", task_id, owner)
            self._transfers.wake(payment)
        with trio.move_on_after(wait_secs):
            for payment in owed.values():
                await self._transfers.wait(payment)
        return results | {key: self.require(key) for key in owed}

    async def cancel(self, key: Key) -> Admission:
        """Stop a running task. Its payment is refunded when the task has ended."""

        def stop() -> None:
            self._tasks.cancel(key)

        def decide(transaction: Transaction, admission: Admission) -> Admission:
            transaction.apply(admission, on.Abort())
            record_cancel(key, transaction)
            transaction.call_after_commit(stop)
            return transaction.require(key)

        return await self._act(key, "cancelled the task", decide)

    async def decide_payment(
        self, key: Key, finding: Finding, transaction_id: str | None
    ) -> Admission:
        """Record the outcome of a payment or refund that the daemon cannot decide."""

        def decide(transaction: Transaction, admission: Admission) -> Admission:
            payment = self._undecided_payment(admission, finding, transaction_id)
            # The transfer's retry loop ends when it next finds that the transfer is decided.
            transaction.call_after_commit(lambda: self._transfers.wake(payment))
            if finding == "kept":  # The owner is told by a note that returns an amount of 0.
                kept = payment.changed(refund_amount="0")
                note = f"operator: kept the refund of {payment.refund}"
                admission = transaction.apply(admission, on.Progressed(note, kept))
                refunded = success_event(self._identity, kept, "", transaction.now)
                return transaction.apply(admission, refunded)
            noted = on.Progressed(f"operator: found it {finding}", payment)
            admission = transaction.apply(admission, noted)
            if transaction_id is None:
                return transaction.apply(admission, on.PaymentDeclined("it was not paid"))
            if finding == "paid":  # No later payload may claim the same transaction.
                payouts.credit(transaction.db, payment.price.network, transaction_id)
            event = success_event(self._identity, payment, transaction_id, transaction.now)
            return transaction.apply(admission, event)

        return await self._act(key, f"recorded the payment as {finding}", decide)

    async def forget(self, key: Key) -> Admission:
        """Delete a result now, instead of at the end of its retention."""
        return await self._act(
            key,
            "deleted the result",
            lambda transaction, task: transaction.apply(task, on.Forget()),
        )

    async def _act(
        self, key: Key, action: str, decide: Callable[[Transaction, Admission], Admission]
    ) -> Admission:
        admission = await self._store.change(
            lambda transaction: decide(transaction, transaction.require(key))
        )
        log.info("task %r of %s: the operator %s", admission.task_id, admission.owner, action)
        return admission

    def _undecided_payment(
        self, admission: Admission, finding: Finding, transaction_id: str | None
    ) -> Payment:
        """Return the payment that this finding decides, or raise Refused."""
        if (finding in ("not_paid", "kept")) != (transaction_id is None):
            why = "`paid` and `refunded` need a transaction, and `not_paid` and `kept` take none"
            raise Refused("bad_request", why)
        if transaction_id is not None and not is_transaction(transaction_id):
            why = f"give only the hash: up to {MAX_TRANSACTION_BYTES} letters and digits"
            raise Refused("bad_request", why)
        payment = admission.payment
        needed = "refund_owed" if finding in ("refunded", "kept") else "settling"
        if payment is None or payment.state != needed:
            found = f"the payment is {payment.state}" if payment else "the task has no payment"
            raise Refused("wrong_state", f"{found}; `{finding}` is for a payment that is {needed}")
        if payment.prepaid == "task":
            raise Refused("wrong_state", "this refund goes to a prepaid balance, with no transfer")
        settler = self._settlers.for_network(payment.price.network)
        if objection := settler.operator_objection(payment, as_unpaid=finding == "not_paid"):
            raise Refused("wrong_state", objection)
        if finding == "kept" and _may_still_be_sent(payment, self._store.now()):
            why = "this refund may still be sent; try again in a few minutes"
            raise Refused("wrong_state", why)
        return payment
