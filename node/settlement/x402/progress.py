"""One real payment that is being collected or refunded, and its progress in the journal."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tallynode.journal.admissions import Admission, Key, Payment
from tallynode.node.provider import events as on
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.settlement.settler import Undecided


def same_transfer(it: Admission | None, payment: Payment) -> Payment | None:
    """Its payment as it now stands, unless that transfer has had its verdict."""
    now = it.payment if it else None
    return now if now and (now.quote_id, now.state) == (payment.quote_id, payment.state) else None


class Case:
    def __init__(self, book: AdmissionStore, key: Key, payment: Payment) -> None:
        self.payment = payment
        self._book = book
        self._key = key

    async def keep(
        self, note: str, only_if: Callable[[Transaction], bool] = lambda draft: True, **fields: Any
    ) -> bool:
        """Returns True once `fields` are on disk. Raises Undecided, or JournalUnavailable."""

        def write(draft: Transaction) -> Payment | None:
            it = draft.find(self._key)
            if it is None or (payment := same_transfer(it, self.payment)) is None:
                return None
            if replace(payment, **fields) == payment or not only_if(draft):
                return payment
            return draft.apply(it, on.Progressed(note, replace(payment, **fields))).payment

        if (kept := await self._book.change(write)) is None:
            raise Undecided("the operator has decided it")
        self.payment = kept
        return replace(kept, **fields) == kept
