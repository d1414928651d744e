"""Checking that the facilitator can be reached, accepts our account, and settles what we sell."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

import trio

from tallynode.config.errors import ConfigError
from tallynode.config.model import Config
from tallynode.config.tokens import KNOWN
from tallynode.node.settlement.settler import Undecided
from tallynode.node.settlement.x402.facilitator import AccountFault, Facilitator
from tallynode.wire.payments import evm
from tallynode.wire.payments.facilitator import Supported

log = logging.getLogger(__name__)

FRESH_SECS = 1.0  # Quotes within this time share one answer from the facilitator.
REFRESH_EVERY_SECS = 60.0  # This keeps `status` up to date while nobody asks for a quote.
PROBE_EVERY_SECS = 15.0  # How often a route that has refused our account may be tried again.
_PROBE_AMOUNT = 10_000


def _priced_assets(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yield the config key, network and asset of everything for which this node takes money."""
    for index, service in enumerate(config.services):
        key = f"services[{index}].price (service {service.id!r})"
        yield from ((key, price.network, price.asset) for price in service.prices)
    if (market := config.market) and market.network and market.asset:
        yield "market.network", market.network, market.asset


def _mismatch(config: Config, supported: Supported, network: str, name: str) -> str | None:
    """Return the reason why the facilitator could not settle this asset as it is configured."""
    if supported.kind(evm.SCHEME, network) is None:
        return f'the facilitator does not settle the scheme "{evm.SCHEME}" on {network}'
    asset, payers = config.assets.find(network, name), supported.fee_payers(evm.SCHEME, network)
    if payers and asset and (named := dict(asset.extra).get("feePayer")) not in payers:
        cause = "pays the fees" if named is None else f"does not have the feePayer {named!a}"
        advice = f"give its [[assets]] extra = {{ feePayer = {payers[0][:128]!a} }}"
        return f"the facilitator {cause}; {advice}"
    return None


def mismatches(config: Config, supported: Supported) -> Iterator[tuple[str, str]]:
    """Yield the config key of each price that the facilitator could not settle, and the reason."""
    for key, network, asset in _priced_assets(config):
        if mismatch := _mismatch(config, supported, network, asset):
            yield key, mismatch


async def probe_account(facilitator: Facilitator, config: Config, route: str) -> None:
    """Try `/verify` or `/settle` with a payment that can move no money. Raises Undecided."""
    priced = (config.assets.find(network, name) for _, network, name in _priced_assets(config))
    # The account is the same on every network, so a node that sells no EVM token names any.
    asset = next(asset for asset in (*priced, *KNOWN.known) if asset and asset.is_eip3009)
    await facilitator.probe(route, asset, _PROBE_AMOUNT)


class Readiness:
    """Knows whether quotes can be given.

    That depends on the facilitator's last answer to `/supported`, and on whether `/verify` or
    `/settle` has refused this node's account, which `/supported` does not show.
    """

    def __init__(
        self, config: Callable[[], Config], facilitator_of: Callable[[Config], Facilitator | None]
    ) -> None:
        self.error: str | None = None  # Why quotes are refused.
        self._config = config
        self._facilitator_of = facilitator_of
        self._supported: Supported | None = None
        self._supported_error: str | None = None
        self._account_faults: dict[str, str] = {}  # By route.
        self._next_probe = -math.inf
        self._last_asked: tuple[object, float] = None, -math.inf
        self._refreshing = trio.Lock()

    async def check(self, config: Config) -> None:
        """Raise ConfigError for a problem that waiting will not fix. Call before using a config.

        A facilitator that is down or refuses our account does not prevent a start, because free
        tasks and tasks that are already paid for do not need the facilitator. A reload is refused
        only if it would put in credentials that the facilitator refuses.
        """
        if (facilitator := self._facilitator_of(config)) is None:
            return
        is_new = config.facilitator != self._config().facilitator
        supported = problem = None
        try:
            supported = await facilitator.supported()
        except Undecided as error:
            if is_new and isinstance(error, AccountFault):
                key = "facilitator_auth" if facilitator.settings.auth else "facilitator_token_file"
                raise ConfigError(config.path, f"payments.{key}", str(error)) from None
            problem = str(error)
        if supported is not None and (mismatch := next(mismatches(config, supported), None)):
            raise ConfigError(config.path, *mismatch)
        self._account_faults.clear()  # The operator may have put the account in order.
        self._remember(config, supported, problem)

    def report_account(self, route: str, fault: str | None) -> None:
        """Note whether a route has just accepted this node's account, or has refused it."""
        if fault is None:
            self._account_faults.pop(route, None)
        elif route != "supported":  # `_refresh` asks that route anyway.
            self._account_faults[route] = fault
            self._next_probe = trio.current_time() + PROBE_EVERY_SECS
        self._update_error()

    async def objection(self, network: str, asset: str) -> str | None:
        """Return the reason why no quote can be given in this asset now, if there is one."""
        await self._refresh()
        if self._supported is None or self._account_faults:
            return "the facilitator is unavailable"
        return _mismatch(self._config(), self._supported, network, asset)

    async def watch(self) -> NoReturn:
        while True:
            await trio.sleep(REFRESH_EVERY_SECS)
            await self._refresh()

    async def _refresh(self) -> None:
        async with self._refreshing:
            if (facilitator := self._facilitator_of(config := self._config())) is None:
                self._account_faults.clear()
                self._remember(config, None, None)
                return
            settings, when = self._last_asked
            if settings == facilitator.settings and trio.current_time() < when + FRESH_SECS:
                return
            try:
                self._remember(config, await facilitator.supported(), None)
            except Undecided as error:
                self._remember(config, None, str(error), error.wait_secs)
            if self._account_faults and trio.current_time() >= self._next_probe:
                self._next_probe = trio.current_time() + PROBE_EVERY_SECS
                for route in list(self._account_faults):
                    with suppress(Undecided):  # The facilitator reports to `report_account`.
                        await probe_account(facilitator, config, route)

    def _remember(
        self,
        config: Config,
        supported: Supported | None,
        problem: str | None,
        wait_secs: float = 0,
    ) -> None:
        if supported is not None:
            problem = next((reason for _, reason in mismatches(config, supported)), None)
        self._supported, self._supported_error = supported, problem
        self._last_asked = config.facilitator, trio.current_time() + wait_secs
        self._update_error()

    def _update_error(self) -> None:
        error = next(iter(self._account_faults.values()), self._supported_error)
        if error and not self.error:
            log.error("new quotes are refused: %s", error)
        elif self.error and not error:
            log.info("the facilitator is back")
        self.error = error
