"""How an attempt to move money can end, and the seam for the mock network's settler."""

from typing import Protocol

from tallynode.journal.admissions import Payment
from tallynode.wire.payments import mock
from tallynode.wire.payments.signing import digest


class Declined(Exception):
    """No money moved for this payment, and none will."""


class Undecided(Exception):
    """Money may or may not have moved. The same call is made again later."""

    wait_secs: float = 0  # No sooner than this.


class Confirming(Undecided):
    """All is well: the chain only needs more time."""


class Stuck(Undecided):
    """Waiting is unlikely to help, so the operator is told at once."""


class Settler(Protocol):
    """Each call returns its transaction. Repeated for one quote, it moves nothing again."""

    async def settle(self, payment: Payment) -> str: ...

    async def refund(self, payment: Payment) -> str: ...


class MockSettler:
    """Net's mock network, which has no balances: every payment succeeds and moves no value."""

    async def settle(self, payment: Payment) -> str:
        return mock.transaction(payment.payload)

    async def refund(self, payment: Payment) -> str:
        return "mock:" + digest(b"tally.refund.mock.tx@1", payment.quote_id.encode())[:32]
