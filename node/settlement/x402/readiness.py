"""Checking that the facilitator can be reached, and that it settles what this node sells."""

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

FRESH_SECS = 1.0  # Quotes within this time share one answer from the facilitator.
REFRESH_EVERY_SECS = 60.0  # This keeps `status` up to date while nobody asks for a quote.


def _priced_assets(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yield the config key, network and asset of everything for which this node takes money."""
    for index, service in enumerate(config.services):
        key = f"services[{index}].price (service {service.id!r})"
        yield from ((key, price.network, price.asset) for price in service.prices)
    if (market := config.market) and market.network and market.asset:
        yield "market.network", market.network, market.asset


def _mismatch(config: Config, supported: Supported, network: str, name: str) -> str | None:
    """Return the reason why the facilitator could not settle this asset as it is configured."""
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
    """Remembers the facilitator's last answer to `/supported`, and what is wrong with it."""

    def __init__(
        self, config: Callable[[], Config], facilitator_of: Callable[[Config], Facilitator | None]
    ) -> None:
        self.error: str | None = None  # What was wrong when the facilitator was last asked.
        self._config = config
        self._facilitator_of = facilitator_of
        self._supported: Supported | None = None
        self._last_asked: tuple[object, float] = None, -math.inf
        self._refreshing = trio.Lock()

    async def check(self, config: Config) -> None:
        """Raise ConfigError for a problem that waiting will not fix. Call before using a config.

        A facilitator that is only down prevents neither a start nor a reload, because free tasks
        and tasks that are already paid for do not need the facilitator.
        """
        if (facilitator := self._facilitator_of(config)) is None:
            return
        try:
            supported = await facilitator.supported()
        except Unauthorized as error:
            raise ConfigError(config.path, "payments.facilitator_token_file", str(error)) from None
        except Undecided as error:
            self._remember(config, None, str(error))
            return
        for key, network, asset in _priced_assets(config):
            if mismatch := _mismatch(config, supported, network, asset):
                raise ConfigError(config.path, key, mismatch)
        self._remember(config, supported, None)

    async def objection(self, network: str, asset: str) -> str | None:
        """Return the reason why no quote can be given in this asset now, if there is one."""
        await self._refresh()
        if self._supported is None:
            return "the facilitator is unavailable"
        return _mismatch(self._config(), self._supported, network, asset)

    async def watch(self) -> NoReturn:
        while True:
            await trio.sleep(REFRESH_EVERY_SECS)
            await self._refresh()

    async def _refresh(self) -> None:
        async with self._refreshing:
            if (facilitator := self._facilitator_of(config := self._config())) is None:
                self._supported = self.error = None
                return
            settings, when = self._last_asked
            if settings == facilitator.settings and trio.current_time() < when + FRESH_SECS:
                return
            try:
                self._remember(config, await facilitator.supported(), None)
            except Undecided as error:
                self._remember(config, None, str(error), error.wait_secs)

    def _remember(
        self,
        config: Config,
        supported: Supported | None,
        problem: str | None,
        wait_secs: float = 0,
    ) -> None:
        if supported is not None:
            mismatches = (
                _mismatch(config, supported, *asset) for _, *asset in _priced_assets(config)
            )
            problem = next(filter(None, mismatches), None)
        if problem and not self.error:
            log.error("new quotes are refused: %s", problem)
        elif self.error and not problem:
            log.info("the facilitator is back")
        self._supported, self.error = supported, problem
        self._last_asked = config.facilitator, trio.current_time() + wait_secs
