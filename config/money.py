"""Reads [payments], [[spend]] and the prices of services."""

from importlib.util import find_spec
from typing import Literal

from attrs import Factory, evolve, frozen

from tallynode.config import values
from tallynode.config.assets import address_on, amount_of, read_assets, read_real_asset
from tallynode.config.errors import how_to_install
from tallynode.config.facilitator import read_facilitator
from tallynode.config.model import (
    MAX_PREPAY_IDLE_SECS,
    PREPAY_IDLE_SECS,
    FacilitatorSettings,
    Price,
    SpendLimit,
    WalletSettings,
)
from tallynode.config.table import Table
from tallynode.config.tokens import Asset, Assets
from tallynode.config.wallet import read_wallet
from tallynode.wire.payments import mock

MAX_PRICES = 8

_PRICE_FORMS = (
    f'"free" or {{ network = "{mock.NETWORK}", asset = "{mock.ASSET}", amount = "2500" }}'
)
_NEEDS_SETTLEMENT = 'needs a [payments] table with settlement = "mock" (moves no value) or "x402"'
_ONLY_X402 = 'is only for settlement = "x402"'
_EXTRA_MODULES = ("wallycore", "Crypto", "httpx")
_idle_secs = values.integer(1, MAX_PREPAY_IDLE_SECS, " of seconds")


@frozen
class Payments:
    """What [payments] and [[assets]] say, for the tables that depend on them."""

    settlement: Literal["mock", "x402"] | None = None
    facilitator: FacilitatorSettings | None = None
    wallet: WalletSettings | None = None
    assets: Assets = Factory(Assets)
    trust_facilitator: bool = False  # An EVM token may be sold with no chain to check payments on.
    accept_prepaid: bool = True


def read_payments(root: Table) -> Payments:
    settlement, accept_prepaid = None, True
    if "payments" in root:
        table = root.table("payments")
        table.check_keys("[payments]")
        hint = 'write "x402" for real money, or "mock", which moves no value'
        settlement = table.required("settlement", _settlement, hint)
        accept_prepaid = table.optional("accept_prepaid", values.boolean) is not False
        if settlement == "x402":
            if not all(map(find_spec, _EXTRA_MODULES)):
                cause = f'"x402" needs the extra of that name; {how_to_install("x402")}'
                raise table.error("settlement", cause)
            return Payments(
                "x402",
                read_facilitator(table),
                read_wallet(table),
                read_assets(root),
                table.optional("trust_facilitator", values.boolean) or False,
                accept_prepaid,
            )
        for key in table.data:
            if key not in ("settlement", "accept_prepaid"):
                raise table.error(key, _ONLY_X402)
    if "assets" in root:
        raise root.error("assets", _ONLY_X402)
    return Payments(settlement, accept_prepaid=accept_prepaid)


def read_spend(root: Table, payments: Payments) -> tuple[SpendLimit, ...]:
    limits: dict[tuple[str, str], SpendLimit] = {}
    for table in root.tables("spend"):
        table.check_keys("[[spend]]")
        asset = read_asset(table, payments, "max_per_task")
        if payments.settlement == "x402":
            _require_wallet(table, payments, asset, "pay")
        if (key := (asset.network, asset.asset)) in limits:
            raise table.error(None, f"is a second entry for {key[1]} on {key[0]}; keep one")
        hint, amount = "an entry needs both max_per_task and max_per_day", amount_of(asset)
        limits[key] = SpendLimit(
            *key,
            max_per_task=table.required("max_per_task", amount, hint),
            max_per_day=table.required("max_per_day", amount, hint),
            max_per_provider_per_day=table.optional("max_per_provider_per_day", amount),
            approve_above=table.optional("approve_above", amount),
            prepay=table.optional("prepay", amount) or 0,
            prepay_idle_secs=table.optional("prepay_idle_secs", _idle_secs) or PREPAY_IDLE_SECS,
        )
        if limits[key].prepay and asset.is_evm and asset.rpc_url is None:
            cause = "needs rpc_url in the asset's [[assets]] entry, to confirm withdrawals"
            raise table.error("prepay", cause)
    return tuple(limits.values())


def read_prices(service: Table, payments: Payments) -> tuple[Price, ...]:
    """Return a service's prices. A free service has none."""
    written = service.data.get("price")
    if isinstance(written, dict):
        return (_read_price(service.table("price"), payments),)
    if not isinstance(written, list) or not all(isinstance(entry, dict) for entry in written):
        service.required("price", _free, f"it has no default: write {_PRICE_FORMS}")
        return ()
    if not 1 <= len(written) <= MAX_PRICES:
        raise service.error("price", f'must list from 1 to {MAX_PRICES} prices, or be "free"')
    prices: dict[tuple[str, str], Price] = {}
    for table in service.tables("price"):
        price = _read_price(table := evolve(table, subject=service.subject), payments)
        if prices.setdefault((price.network, price.asset), price) is not price:
            raise table.error(None, f"is a second price in {price.asset}; keep one")
    if len({price.metered for price in prices.values()}) > 1:
        raise service.error("price", "must have `metered` in every one of its prices, or in none")
    return tuple(prices.values())


def _read_price(table: Table, payments: Payments) -> Price:
    table.check_keys("a service's price")
    asset = read_asset(table, payments, "amount")
    amount = table.required("amount", amount_of(asset))
    per_kib = table.optional("per_kib", amount_of(asset)) or 0
    metered = table.optional("metered", values.boolean) or False
    if amount == 0:
        raise table.error("amount", 'must be above 0; to charge nothing, write price = "free"')
    pay_to = table.optional("pay_to", address_on(asset.network))
    if payments.settlement == "x402":
        _require_facilitator(table, payments)
        if pay_to is None:
            raise table.error("pay_to", "is missing; give the address that is to be paid")
        if asset.is_named(asset.network, pay_to):
            raise table.error("pay_to", "is the token's own address; give your wallet's")
        if asset.is_evm and asset.rpc_url is None and not payments.trust_facilitator:
            raise table.error(
                None,
                f"needs rpc_url in the [[assets]] entry of {asset.symbol} on {asset.network}, so "
                "that each payment is checked on the chain; to believe the facilitator instead, "
                "set trust_facilitator = true in [payments]",
            )
    return Price(asset.network, asset.asset, amount, pay_to, asset.extra, per_kib, metered)


def read_market_asset(table: Table, payments: Payments) -> Asset:
    asset = read_asset(table, payments)
    if payments.settlement == "x402":
        _require_facilitator(table, payments)
        _require_wallet(table, payments, asset, "hold and pay out balances")
        if asset.rpc_url is None:
            raise table.error(
                "asset", "needs rpc_url in [[assets]], to confirm funding and payouts"
            )
    return asset


def read_asset(table: Table, payments: Payments, amount_key: str | None = None) -> Asset:
    if payments.settlement is None:
        raise table.error(None if amount_key else "asset", _NEEDS_SETTLEMENT)
    if payments.settlement == "x402":
        return read_real_asset(table, payments.assets, amount_key)
    for key, only in (("network", mock.NETWORK), ("asset", mock.ASSET)):
        found = table.required(key, values.string, f'with mock settlement it is "{only}"')
        if found != only:
            case = " (letter case counts)" if found.lower() == only else ""
            cause = f'mock settlement has only the {key} "{only}"{case}, not {values.show(found)}'
            raise table.error(key, cause)
    return next(asset for asset in payments.assets.known if asset.network == mock.NETWORK)


def _require_facilitator(table: Table, payments: Payments) -> None:
    if payments.facilitator is None:
        raise table.error(None, "needs facilitator_url in [payments]; there is no default")


def _require_wallet(table: Table, payments: Payments, asset: Asset, purpose: str) -> None:
    if not asset.is_eip3009:
        raise table.error("network", f"the wallet can {purpose} only in EIP-3009 tokens (eip155:)")
    if payments.wallet is None:
        cause = f"needs wallet_key_file or wallet_signer in [payments], to {purpose}"
        raise table.error(None, cause)


def _settlement(value: object) -> Literal["mock", "x402"]:
    found = values.string(value).strip().lower()
    if found not in ("mock", "x402"):
        raise ValueError(f'must be "mock" or "x402", not {values.show(value)}')
    return "mock" if found == "mock" else "x402"


def _free(value: object) -> None:
    if not isinstance(value, str) or value.strip().lower() != "free":
        raise ValueError(f"must be {_PRICE_FORMS}, not {values.show(value)}")
