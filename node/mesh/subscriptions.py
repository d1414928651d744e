"""Our subscriptions to reply channels on one session, shared by all calls to a service."""

import math

from attrs import define

from tallynode.wire.transport.membership import UNAUTHORIZED, Ack

# Net bars a peer for 30 s after 16 refusals in a minute. Both of these keep us below that.
REFUSAL_MEMORY_SECS = 10.0
FIRST_UNAUTHORIZED_WAIT_SECS = 0.1


@define(eq=False)
class Subscription:
    accepted: bool = False
    nonce: int | None = None  # Of the request that is under way.
    asked: int = 0
    ask_at: float = -math.inf
    refusal: int | None = None  # Stands until `ask_at`.


class Subscriptions:
    def __init__(self) -> None:
        self._by_service: dict[str, Subscription] = {}
        self._unauthorized = 0

    def __getitem__(self, service: str) -> Subscription:
        if service not in self._by_service:
            self._by_service[service] = Subscription()
        return self._by_service[service]

    def doubt(self) -> None:
        """Make the next call to each service subscribe again."""
        for subscription in self._by_service.values():
            subscription.accepted = False

    def acknowledged(self, ack: Ack, now: float) -> bool:
        """Whether this answered a request that was under way."""
        subscriptions = self._by_service.values()
        subscription = next((s for s in subscriptions if s.nonce == ack.nonce), None)
        if subscription is None:
            return False
        subscription.nonce = None  # Net remembers its verdict by nonce.
        subscription.asked = 0
        subscription.accepted = ack.accepted
        if ack.accepted:
            self._unauthorized = 0
            subscription.ask_at = now
        elif ack.reason == UNAUTHORIZED:
            wait = FIRST_UNAUTHORIZED_WAIT_SECS * 2 ** min(self._unauthorized, 7)
            self._unauthorized += 1
            subscription.ask_at = now + wait
        else:
            subscription.refusal = ack.reason
            refused = sum(s.refusal is not None for s in subscriptions)
            subscription.ask_at = now + REFUSAL_MEMORY_SECS * refused
        return True
