"""The wallet's address, and what it holds."""

from typing import Any

import trio
from msgspec import Struct

from tallynode.config.tokens import Asset
from tallynode.node.admin.http.routing import NoParams, Route
from tallynode.node.chain.reader import ChainUnavailable
from tallynode.node.daemon import Node
from tallynode.node.support.errors import Refused

BALANCE_SECS = 10.0


class Holding(Struct, kw_only=True):
    """`balance` is in atomic units, and `shown` in the token's. Without them, `error` says why."""

    network: str
    asset: str
    symbol: str
    balance: str | None = None
    shown: str | None = None
    error: str | None = None


class Wallet(Struct):
    address: str
    signer: str  # "key" or "command"
    assets: list[Holding]


def _in_use(node: Node) -> list[Asset]:
    config = node.config
    named = {(it.network, it.asset) for it in config.spend}
    named |= {(it.network, it.asset) for service in config.services for it in service.prices}
    known = config.assets.known
    return [it for it in known if it.is_evm and (it.rpc_url or (it.network, it.asset) in named)]


def routes(node: Node) -> list[Route[Any, Any]]:
    async def fill(holding: Holding, asset: Asset, address: str) -> None:
        if (chain := node.chain.chain(asset)) is None:
            holding.error = "its [[assets]] entry needs an rpc_url"
            return
        try:
            with trio.fail_after(BALANCE_SECS):
                balance = await chain.balance(asset.asset, address)
            holding.balance, holding.shown = str(balance), asset.show(balance)
        except ChainUnavailable as error:
            holding.error = str(error)
        except trio.TooSlowError:
            holding.error = f"the RPC server gave no answer in {BALANCE_SECS:g} s"

    async def wallet(_: NoParams) -> Wallet:
        settings, signer = node.config.wallet, node.chain.signer()
        if settings is None or signer is None:
            how = 'set settlement = "x402", and wallet_key_file or wallet_signer, in [payments]'
            raise Refused("no_wallet", f"this node has no wallet; {how}")
        view = Wallet(signer.address, "command" if settings.signer else "key", [])
        async with trio.open_nursery() as nursery:
            for asset in _in_use(node):
                holding = Holding(network=asset.network, asset=asset.asset, symbol=asset.symbol)
                view.assets.append(holding)
                nursery.start_soon(fill, holding, asset, signer.address)
        return view

    summary = "The wallet's address and balances."
    return [Route("GET", "/v1/wallet", summary, NoParams, Wallet, wallet)]
