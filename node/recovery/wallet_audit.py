"""Compares the wallet's balances with what the node holds for others.

The `wallet`, `doctor` and `verify` commands all report this comparison.
"""

from collections.abc import Iterable
from functools import partial

import trio

from tallynode.config import layout
from tallynode.config.model import Config
from tallynode.config.tokens import Asset
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.set_aside import held_for_others
from tallynode.journal.thread import in_thread
from tallynode.journal.writer import Journal, open_journal
from tallynode.node.chain.clients import ChainClients
from tallynode.node.chain.http import Http
from tallynode.node.chain.reader import ChainUnavailable
from tallynode.node.chain.rpc import rpc_chains
from tallynode.node.chain.set_aside import Claims, balance_and_owed
from tallynode.wire.admin.maintenance import Audit
from tallynode.wire.admin.money import WalletBalance


async def wallet_balances(
    config: Config, journal: Journal, chains: ChainClients
) -> list[WalletBalance]:
    """Return a balance for each EVM asset that the node uses, or holds for others."""
    named = {(limit.network, limit.asset) for limit in config.spend}
    named |= {(price.network, price.asset) for sold in config.services for price in sold.prices}
    assets = [
        asset
        for asset in config.assets.known
        if asset.is_evm
        and (chains.chain(asset) or (asset.network, asset.asset) in named or _held(journal, asset))
    ]
    return await _balances(assets, journal, chains)


async def compare_wallet(
    config: Config, journal: Journal, chains: ChainClients, audit: Audit
) -> None:
    """Add the comparison to an audit of the journal. A shortfall is a problem."""
    assets = [asset for asset in config.assets.known if asset.is_evm and _held(journal, asset)]
    audit.wallet = await _balances(assets, journal, chains)
    audit.problems += [f"wallet: {view.comparison}" for view in audit.wallet if view.shortfall]
    audit.ok = not audit.problems


def compare_wallet_of_stopped_node(config: Config, audit: Audit) -> None:
    async def compare(journal: Journal) -> None:
        async with Http() as http:
            chains = ChainClients(lambda: config, rpc_chains(http), journal)
            await compare_wallet(config, journal, chains, audit)

    with open_journal(config.directory / layout.JOURNAL, in_thread) as journal:
        trio.run(compare, journal)


def _held(journal: Journal, asset: Asset) -> Claims:
    return journal.read(lambda db: held_for_others(db, asset.network, asset.asset))


async def _balances(
    assets: Iterable[Asset], journal: Journal, chains: ChainClients
) -> list[WalletBalance]:
    views = []
    async with trio.open_nursery() as nursery:
        for asset in assets:
            view = WalletBalance(network=asset.network, asset=asset.asset, symbol=asset.symbol)
            views.append(view)
            nursery.start_soon(_fill_in, view, asset, journal, chains)
    return views


async def _fill_in(
    view: WalletBalance, asset: Asset, journal: Journal, chains: ChainClients
) -> None:
    signer, chain = chains.signer(), chains.chain(asset)
    if signer is None or chain is None:
        view.error = "its [[assets]] entry needs an rpc_url" if signer else "the node has no wallet"
        return
    try:
        read_held = partial(_held, journal, asset)
        balance, owed = await balance_and_owed(read_held, chain, asset, signer.address)
    except (ChainUnavailable, JournalUnavailable) as error:
        view.error = str(error)
        return
    view.balance, view.shown, view.owed = str(balance), asset.show(balance), str(owed)
    if owed > balance:
        view.shortfall = str(owed - balance)
    if owed:
        outcome = "missing" if view.shortfall else "this node's own"
        view.comparison = (
            f"{asset.show(owed)} on {asset.network} is held for others, and the wallet has "
            f"{view.shown}, so {asset.show(abs(balance - owed))} is {outcome}"
        )
