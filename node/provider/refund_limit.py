"""Limits the running time that requesters get for nothing, by way of refunds.

A requester that can make a task time out gets the work and its money back, and a new identity
costs nothing. Each service therefore keeps a balance of refunded running time for each owner, and
one for all owners together. Both are leaky buckets:

- A refunded task adds the time for which it ran.
- Each balance falls at a steady rate, by its whole limit in one period.
- A task that stays paid takes `timeout_secs` off its owner's balance, because its price covered
  that much time. What it takes off there also comes off the balance of the service.

An owner waits before it can reserve a task while its own balance is over its limit. While the
balance of the service is over its limit, two more groups wait: owners that have never completed a
purchase, and owners that have used more than a small share of their own limit. No refund is ever
withheld, and nobody waits after paying.
"""

import math

from tallynode.journal import admissions, refunded_time
from tallynode.journal.admissions import Terms
from tallynode.journal.database import Db
from tallynode.journal.refunded_time import Balance
from tallynode.journal.values import SECOND, Owner

DEFAULT_TIMEOUTS_PER_PEER = 4
MIN_DEFAULT_SECS_PER_PEER = 300
DEFAULT_PEERS_PER_SERVICE = 4
# While the service is over its limit, this share of each owner's limit remains.
REDUCED_SHARE = 0.25
SHORTEST_PERIOD_SECS = 3600
# The period is longer if refunded tasks could otherwise keep more than this share of slots busy.
MAX_SHARE_OF_SLOTS = 0.1


def reason_to_wait(db: Db, owner: Owner, terms: Terms, now: int) -> str | None:
    """Return a sentence for an owner that may not reserve a task yet, or None if it may."""
    return RefundLimit(db, terms, now).reason_to_wait(owner) if terms.price else None


def _explained(whose: str, wait_secs: float) -> str:
    minutes = math.ceil(wait_secs / 60)
    return (
        f"the provider has refunded too much running time {whose} lately, "
        f"and takes this purchase in about {minutes} minute(s)"
    )


class RefundLimit:
    """The balances of one service at one moment, inside one journal transaction."""

    def __init__(self, db: Db, terms: Terms, now: int) -> None:
        self._db, self._now = db, now
        self._service = terms.offer.service_id
        spec = terms.executor_spec
        self._timeout_secs = spec.timeout_secs
        self._peer_limit = spec.max_refunded_secs_per_peer or max(
            MIN_DEFAULT_SECS_PER_PEER, DEFAULT_TIMEOUTS_PER_PEER * spec.timeout_secs
        )
        self._service_limit = spec.max_refunded_secs or DEFAULT_PEERS_PER_SERVICE * self._peer_limit
        slots = max(1, terms.offer.bounds.max_in_flight)
        self._period_secs = max(
            SHORTEST_PERIOD_SECS, self._service_limit / (MAX_SHARE_OF_SLOTS * slots)
        )

    def count_refunded(self, owner: Owner, ran_secs: float) -> None:
        self._add(owner, ran_secs)
        self._add(None, ran_secs)

    def count_paid(self, owner: Owner) -> None:
        if credit := min(self._balance(owner), self._timeout_secs):
            self._add(owner, -credit)
            self._add(None, -credit)

    def reason_to_wait(self, owner: Owner) -> str | None:
        if secs := self._secs_until(owner, self._peer_limit):
            return _explained("to this buyer", secs)
        secs = self._secs_until(None, self._service_limit)
        if secs and admissions.has_completed_purchase(self._db, owner):
            secs = min(secs, self._secs_until(owner, REDUCED_SHARE * self._peer_limit))
        return _explained("of this service", secs) if secs else None

    def _rate(self, owner: Owner | None) -> float:
        """Return how many seconds a balance loses in each second."""
        return (self._peer_limit if owner else self._service_limit) / self._period_secs

    def _balance(self, owner: Owner | None) -> float:
        if (stored := refunded_time.get(self._db, self._service, owner)) is None:
            return 0.0
        # The clock may have been set back. A balance must then not wait for it to catch up.
        elapsed_secs = abs(self._now - stored.updated_at) / SECOND
        return max(0.0, stored.secs - elapsed_secs * self._rate(owner))

    def _secs_until(self, owner: Owner | None, limit: float) -> float:
        """Return how long a balance takes to fall to `limit`."""
        return max(0.0, self._balance(owner) - limit) / self._rate(owner)

    def _add(self, owner: Owner | None, secs: float) -> None:
        balance = Balance(self._balance(owner) + secs, self._now)
        refunded_time.save(self._db, self._service, owner, balance)
