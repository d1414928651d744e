"""Providers' catalogs, read as seldom as is safe."""

import trio
from attrs import Factory, define

from tallynode.node.requester.provider_client import Remote
from tallynode.node.requester.refusals import StepError
from tallynode.wire.a2a.documents import Offer

MAX_RECENT_OFFERS = 1024


@define
class _Reading:
    over: trio.Event = Factory(trio.Event)
    answered: bool = False
    offers: list[Offer] | None = None
    setback: StepError | None = None


class Catalogs:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._readings: dict[int, _Reading] = {}
        self._recent: dict[tuple[int, str | None], Offer] = {}  # By provider and service.

    async def describe(self, provider: int) -> list[Offer] | None:
        """As `Remote.describe`. Purchases that overlap share one reading, and its deadline."""
        while (reading := self._readings.get(provider)) is not None:
            await reading.over.wait()
            if reading.setback is not None:
                raise StepError(reading.setback.refusal, sent=reading.setback.sent)
            if reading.answered:
                return reading.offers
        reading = self._readings[provider] = _Reading()
        try:
            reading.offers, reading.answered = await self._remote.describe(provider), True
        except StepError as setback:
            reading.setback = setback
            raise
        finally:
            del self._readings[provider]
            reading.over.set()
        return reading.offers

    def remember(self, provider: int, offer: Offer) -> None:
        self._recent[provider, offer.service_id] = offer
        if len(self._recent) > MAX_RECENT_OFFERS:
            del self._recent[next(iter(self._recent))]

    def recent(self, provider: int, service: str | None) -> Offer | None:
        """It may be out of date, so the provider must be asked to check it."""
        return self._recent.get((provider, service))

    def forget(self, provider: int, service: str | None) -> None:
        self._recent.pop((provider, service), None)
