"""The settler of Net's mock network."""

import math

from tallynode.journal.admissions import Payment
from tallynode.node.settlement.settler import PaymentProgress
from tallynode.wire.payments import mock
from tallynode.wire.payments.x402 import Payload


class MockSettler:
    """A `Settler` for a network with no balances: every transfer succeeds and moves no value."""

    def handles(self, network: str) -> bool:
        return network == mock.NETWORK

    async def quote_objection(self, requirements: bytes) -> str | None:
        return None

    def replay_key(self, payload: Payload) -> str:
        return mock.replay_key(payload)

    def accept(self, payment: Payment, *, has_arrived: bool) -> Payment | str:
        return payment

    def settle_at_once(self, payment: Payment) -> str | None:
        return mock.transaction(payment.payload)

    async def verify(self, payload: bytes, requirements: bytes) -> str | None:
        return None

    async def has_arrived(self, payment: Payment) -> bool:
        return False

    async def collect(self, progress: PaymentProgress) -> str:
        return mock.transaction(progress.payment.payload)

    async def refund(self, progress: PaymentProgress) -> str:
        return mock.refund_transaction(progress.payment.quote_id)

    def max_pause_secs(self, payment: Payment) -> float:
        return math.inf

    def operator_objection(self, payment: Payment, *, as_unpaid: bool) -> str | None:
        return "mock payments are settled automatically, and need no decision by the operator"
