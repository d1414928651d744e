"""Whether the facilitator is there, and settles what this node sells."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NoReturn

import trio

from tallynode.config.errors import ConfigError
from tallynode.config.model import Config
from tallynode.node.settlement.settler import Undecided
from tallynode.node.settlement.x402.facilitator import Facilitator, Unauthorized
from tallynode.wire.payments import evm
from tallynode.wire.payments.facilitator import Supported

log = logging.getLogger(__name__)

FRESH_SECS = 1.0  # Quotes within this time share one answer.
LOOK_EVERY_SECS = 60.0  # With no quotes to prompt it, so that `status` stays true.


def _sold(config: Config) -> Iterator[tuple[str, str, str]]:
    """The key, network and asset of everything that takes money."""
    for index, service in enumerate(config.services):
        key = f"services[{index}].price (service {service.id!r})"
        yield from ((key, price.network, price.asset) for price in service.prices)
    if (market := config.market) and market.network and market.asset:
        yield "market.network", market.network, market.asset


def _gap(config: Config, supported: Supported, network: str, name: str) -> str | None:
    if (kind := supported.kind(evm.SCHEME, network)) is None:
        return f'the facilitator does not settle the scheme "{evm.SCHEME}" on {network}'
    asset = config.assets.find(network, name)
    if "feePayer" in (kind.extra or {}) and asset and "feePayer" not in dict(asset.extra):
        payer = ascii(str((kind.extra or {})["feePayer"])[:128])
        return (
            f"the facilitator pays the fees; give its [[assets]] extra = {{ feePayer = {payer} }}"
        )
    return None


class Readiness:
    def __init__(
        self, config: Callable[[], Config], reach: Callable[[Config], Facilitator | None]
    ) -> None:
        self.fault: str | None = None  # As of the last look.
        self._config = config
        self._reach = reach
        self._supported: Supported | None = None
        self._seen: tuple[object, float] = None, -math.inf
        self._looking = trio.Lock()

    async def check(self, config: Config) -> None:
        """At the start and before a reload. Raises ConfigError for what waiting will not mend.

        A facilitator that is merely down stops neither: free and paid-for work do not need it.
        """
        if (facilitator := self._reach(config)) is None:
            return
        try:
            supported = await facilitator.supported()
        except Unauthorized as error:
            raise ConfigError(config.path, "payments.facilitator_token_file", str(error)) from None
        except Undecided as error:
            self._note(config, None, str(error))
            return
        for key, network, asset in _sold(config):
            if gap := _gap(config, supported, network, asset):
                raise ConfigError(config.path, key, gap)
        self._note(config, supported, None)

    async def objection(self, network: str, asset: str) -> str | None:
        """Why no quote can be given in this asset now."""
        await self._look()
        if self._supported is None:
            return "the facilitator is unavailable"
        return _gap(self._config(), self._supported, network, asset)

    async def watch(self) -> NoReturn:
        while True:
            await trio.sleep(LOOK_EVERY_SECS)
            await self._look()

    async def _look(self) -> None:
        async with self._looking:
            if (facilitator := self._reach(config := self._config())) is None:
                self._supported = self.fault = None
                return
            settings, when = self._seen
            if settings == facilitator.settings and trio.current_time() < when + FRESH_SECS:
                return
            try:
                self._note(config, await facilitator.supported(), None)
            except Undecided as error:
                self._note(config, None, str(error), error.wait_secs)

    def _note(
        self,
        config: Config,
        supported: Supported | None,
        fault: str | None,
        wait_secs: float = 0,
    ) -> None:
        if supported is not None:
            gaps = (_gap(config, supported, *asset) for _, *asset in _sold(config))
            fault = next(filter(None, gaps), None)
        if fault and not self.fault:
            log.error("new quotes are refused: %s", fault)
        elif self.fault and not fault:
            log.info("the facilitator is back")
        self._supported, self.fault = supported, fault
        self._seen = config.facilitator, trio.current_time() + wait_secs
