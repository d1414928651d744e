"""Reads [[assets]], and parses the networks, wallet addresses and amounts of other tables."""

import re
from collections.abc import Callable
from typing import Any

from attrs import evolve

from tallynode.config import values
from tallynode.config.addresses import service_url
from tallynode.config.table import Table
from tallynode.config.tokens import DEFAULT_CONFIRMATIONS, EVM, Asset, Assets, Confirmations
from tallynode.wire.payments import evm, mock, units

MAX_ASSETS = 256
MAX_ADDRESS_BYTES = 128
MAX_CONFIRMATIONS = 10_000
MAX_RPC_URLS = 8
_MAX_EXTRA_KEYS = 8
_MAX_EXTRA_BYTES = 256

_Parsers = dict[str, Callable[[object], Any]]
_NETWORK = re.compile(r"[-a-z0-9]{3,8}:[-_a-zA-Z0-9]{1,32}")


def read_assets(root: Table) -> Assets:
    assets, seen = Assets(), set()
    if len(tables := root.tables("assets")) > MAX_ASSETS:
        raise root.error("assets", f"has more than {MAX_ASSETS} entries")
    for table in tables:
        asset = _read_entry(table, assets)
        if (asset.network, asset.asset) in seen:
            raise table.error(None, f"is a second entry for {asset.asset}; keep one")
        seen.add((asset.network, asset.asset))
        assets = assets.plus(asset)
    return assets


def _read_entry(table: Table, assets: Assets) -> Asset:
    table.check_keys("[[assets]]")
    network = table.required("network", real_network)
    name = table.required("asset", values.string).strip()
    asset = assets.find(network, name) or _by_symbol(assets, network, name)
    is_evm = network.startswith(EVM)
    parsers: _Parsers = {
        "symbol": _symbol,
        "decimals": values.integer(0, units.MAX_DECIMALS),
    }
    signing: _Parsers = {"eip712_name": values.name, "eip712_version": values.name}
    chain: _Parsers = {"confirmations": _confirmations}
    if not is_evm:
        for key in (*signing, *chain, "rpc_url", "max_refunds_per_day"):
            if key in table:
                raise table.error(key, f"is only for EVM networks, which begin with {EVM}")
    if asset is None:
        name = table.required("asset", address_on(network))
        hint = "this asset is not a well-known one, so take it from the token's contract"
        needed = parsers | signing if is_evm else parsers
        asset = Asset(
            network,
            name,
            **{key: table.required(key, parse, hint) for key, parse in needed.items()},
        )
    given = (parsers | signing | chain).items()
    asset = evolve(
        asset, **{key: table.required(key, parse) for key, parse in given if key in table}
    )
    if urls := table.optional("rpc_url", _rpc_urls):
        asset = evolve(asset, rpc_url=urls[0], other_rpc_urls=urls[1:])
        if "confirmations" not in table:
            asset = evolve(asset, confirmations=DEFAULT_CONFIRMATIONS.get(network, 1))
    if asset.confirmations != 1 and asset.rpc_url is None:
        raise table.error(
            "confirmations", "needs rpc_url, because confirmations are read from the chain"
        )
    asset = evolve(
        asset,
        max_refunds_per_day=table.optional("max_refunds_per_day", amount_of(asset)),
        scheme_extra=table.optional("extra", _extra) or (),
    )
    if asset.rpc_url and not asset.is_eip3009:
        raise table.error("rpc_url", "can confirm only EIP-3009 transfers, which `extra` rules out")
    return asset


def read_real_asset(table: Table, assets: Assets, amount_key: str | None = None) -> Asset:
    """Return the asset that a table names by its address or its symbol.

    If the table has no `asset` key, the symbol in its amount, as in "0.25 USDC", names the asset.
    """
    network = table.required("network", real_network)
    written = table.data.get(amount_key or "")
    name = units.symbol_in(written) if isinstance(written, str) else None
    if "asset" in table or name is None:
        name = table.required("asset", values.string, "give the token's address or its symbol")
    name = name.strip()
    if asset := assets.find(network, name) or _by_symbol(assets, network, name):
        return asset
    cause = f"{values.show(name)} does not name exactly one known asset on {network}"
    raise table.error("asset", f"{cause}; give its address, and describe it in [[assets]]")


def _by_symbol(assets: Assets, network: str, symbol: str) -> Asset | None:
    found = [
        asset
        for asset in assets.known
        if asset.network == network and asset.symbol.lower() == symbol.lower()
    ]
    return found[0] if len(found) == 1 else None


def amount_of(asset: Asset) -> Callable[[object], int]:
    """Return a parser for "2500" (atomic units) or "0.25 USDC". It refuses a bare "0.25"."""

    def parse(value: object) -> int:
        if isinstance(value, str) and re.search(r"[0-9.]\s*[A-Za-z]{2}|[0-9]\s+[A-Za-z]", value):
            return units.parse(value, asset.symbol, asset.decimals)
        try:
            return values.amount(value)
        except ValueError as error:
            raise ValueError(f'{error}; or write it as "0.25 {asset.symbol}"') from None

    return parse


def real_network(value: object) -> str:
    found = values.string(value)
    if found.lower().startswith(mock.NETWORK.partition(":")[0] + ":"):
        raise ValueError("mock money is free to make, so it is refused beside real settlement")
    if found.lower().startswith("xrpl:"):
        raise ValueError("XRPL is not supported; use an EVM network or Solana")
    if not _NETWORK.fullmatch(found) or (
        found.startswith(EVM) and not re.fullmatch("[1-9][0-9]*", found.removeprefix(EVM))
    ):
        raise ValueError(f'must be a CAIP-2 name such as "eip155:8453", not {values.show(found)}')
    return found


def address_on(network: str) -> Callable[[object], str]:
    return evm_address if network.startswith(EVM) else _any_address


def _any_address(value: object) -> str:
    found = values.text(MAX_ADDRESS_BYTES)(value)
    if not found or not found.isprintable() or " " in found:
        raise ValueError(f"must be an address with no blank space, not {values.show(found)}")
    return found


def evm_address(value: object) -> str:
    found = values.string(value).strip()
    if not re.fullmatch("0x[0-9a-fA-F]{40}", found):
        # The value is not quoted, because it may be a private key that was pasted by mistake.
        raise ValueError(f"must be 0x and 40 hex digits, but has {len(found)} characters")
    if int(found, 16) == 0:
        raise ValueError("is the zero address, which nobody owns")
    evm.checksummed(found)
    return found


def _rpc_urls(value: object) -> tuple[str, ...]:
    urls = value if isinstance(value, list) else [value]
    if not 1 <= len(urls) <= MAX_RPC_URLS:
        raise ValueError(f"must be one URL, or a list of 1 to {MAX_RPC_URLS} URLs")
    return tuple(dict.fromkeys(map(service_url, urls)))


def _confirmations(value: object) -> Confirmations:
    if not isinstance(value, str):
        return values.integer(1, MAX_CONFIRMATIONS)(value)
    if value not in ("safe", "finalized"):
        raise ValueError(f'must be a number, "safe" or "finalized", not {values.show(value)}')
    return "safe" if value == "safe" else "finalized"


def _symbol(value: object) -> str:
    if not units.SYMBOL.fullmatch(found := values.string(value)):
        raise ValueError(f"must be a letter and up to 15 more characters, not {values.show(found)}")
    return found


def _extra(value: object) -> tuple[tuple[str, str | int], ...]:
    if not isinstance(value, dict) or len(value) > _MAX_EXTRA_KEYS:
        raise ValueError(f'must be like {{ feePayer = "..." }}, with up to {_MAX_EXTRA_KEYS} keys')
    if {"name", "version"} & value.keys():
        raise ValueError("takes no name or version; set eip712_name and eip712_version")
    number, text = values.integer(0, 2**53), values.text(_MAX_EXTRA_BYTES)
    return tuple(
        (values.word(key), (number if type(item) is int else text)(item))
        for key, item in value.items()
    )
