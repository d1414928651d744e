"""The interface of a settler, which moves money on one kind of network, and how an attempt ends.

A settler knows nothing about tasks. It is given a payment, makes one attempt to collect or refund
that payment, and returns the transaction or raises one of the exceptions below. `retry.py` repeats
the attempt until the transfer is decided.
"""

import math
from collections.abc import Callable, Mapping
from typing import Protocol, Unpack

from tallynode.config.model import Config
from tallynode.journal.admissions import Payment, PaymentChanges
from tallynode.journal.database import Db
from tallynode.wire.payments.x402 import Payload


class Declined(Exception):
    """No money has moved for this payment, and none will."""


class Undecided(Exception):
    """Money may or may not have moved, so the attempt is repeated later."""

    wait_secs: float = 0  # The least time to wait before the next attempt.


class Confirming(Undecided):
    """Nothing is wrong, but the chain needs more blocks before the transfer can be decided."""


class Stuck(Undecided):
    """Waiting is unlikely to help, so the transfer is shown to the operator at once."""


class NeedsOperator(Stuck):
    """Only a command or another config can help, so the refund keeps no task while it waits."""


class Unsendable(Stuck):
    """The facilitator will never send this refund or payout, so it is not retried on a timer."""

    wait_secs = math.inf

    def __init__(self, reason: str) -> None:
        super().__init__(f"the facilitator refuses the transfer for good, with the reason {reason}")
        self.reason = reason


class AlreadyDecided(Exception):
    """The outcome of the transfer has been recorded by other means, such as by the operator."""


class PaymentProgress(Protocol):
    """A payment that is being collected or refunded, and a way to journal how far that has got."""

    payment: Payment

    async def save(
        self,
        note: str,
        only_if: Callable[[Db], bool] | None = None,
        **changes: Unpack[PaymentChanges],
    ) -> bool:
        """Change the payment, add `note` to its history, and return True once that is on disk.

        `only_if` runs in the same transaction. If it returns False, the payment is left unchanged
        and this method returns False. Raises AlreadyDecided or JournalUnavailable.
        """


class Settler(Protocol):
    """Collects and refunds payments on one kind of network."""

    def handles(self, network: str) -> bool:
        """Whether payments on this network go through this settler."""

    async def quote_objection(self, requirements: bytes) -> str | None:
        """Return the reason why a payment of these requirements could not be settled just now."""

    def replay_key(self, payload: Payload) -> str:
        """Return a key that is equal for all payloads that would move the same money.

        Raises Malformed.
        """

    def accept(self, payment: Payment, *, has_arrived: bool) -> Payment | str:
        """Return a new payment as it should be recorded, or the reason for refusing it.

        This method does no I/O. `has_arrived` says that the money is known to have moved already.
        """

    def settle_at_once(self, payment: Payment) -> str | None:
        """Return the transaction of an accepted payment, if recording the payment also settles it.

        This method does no I/O. None means that `collect` must move the money.
        """

    async def verify(self, payload: bytes, requirements: bytes) -> str | None:
        """Return why a payment is invalid, without moving its money. Raises Undecided."""

    async def has_arrived(self, payment: Payment) -> bool:
        """Whether somebody else has already settled this payment, which is not yet recorded."""

    async def collect(self, progress: PaymentProgress) -> str:
        """Make one attempt to collect the payment, and return its transaction.

        However often this is repeated, the money moves once. Raises Declined or Undecided.
        """

    async def refund(self, progress: PaymentProgress) -> str:
        """Make one attempt to return the payment, with the same guarantees as `collect`."""

    def max_pause_secs(self, payment: Payment) -> float:
        """Return the longest time that may pass before the next attempt on this payment."""

    def operator_objection(self, payment: Payment, *, as_unpaid: bool) -> str | None:
        """Return the reason why the operator may not record the outcome of this transfer now."""


class Settlers:
    """Chooses the settler for a payment. `by_name` is keyed by the values of `settlement`."""

    def __init__(self, config: Callable[[], Config], by_name: Mapping[str, Settler]) -> None:
        self._config = config
        self._by_name = by_name

    @property
    def configured(self) -> Settler:
        """The only settler through which new payments are accepted."""
        return self._by_name[self._config().settlement or "mock"]

    def for_network(self, network: str) -> Settler:
        """Return the settler of a network, whatever the config says.

        A payment stays with its own settler after the config has changed, so that a real payment
        can never be settled by the mock.
        """
        return next(settler for settler in self._by_name.values() if settler.handles(network))
