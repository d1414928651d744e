"""The routes that list, withdraw and resolve prepaid balances."""

import logging
from collections.abc import Callable
from functools import partial

from tallynode.config.assets import amount_of
from tallynode.config.model import Config
from tallynode.config.values import amount
from tallynode.journal import prepaid as accounts
from tallynode.journal.database import Db
from tallynode.journal.orders import Order
from tallynode.journal.prepaid import Account
from tallynode.journal.values import SECOND
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import filtered_page, peer_id
from tallynode.node.admin.views import peer_name
from tallynode.node.recovery.balances import side_of
from tallynode.node.recovery.unresolved import stake
from tallynode.node.requester.prepaid import rules
from tallynode.node.requester.requester import Requester
from tallynode.node.support import logs
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import prepaid as api
from tallynode.wire.admin.endpoint import PageRequest

log = logging.getLogger(__name__)


def _view(config: Config, account: Account) -> api.BalanceView:
    key = account.key
    return api.BalanceView(
        peer=str(key.peer),
        peer_name=peer_name(config, key.peer),
        side=side_of(key),
        network=key.network,
        asset=key.asset,
        balance=str(account.balance),
        shown=config.assets.show(key.network, key.asset, account.balance),
        in_transit=str(account.figures.in_transit),
        used_at=account.used_at // SECOND,
        unresolved=account.unresolved_since is not None,
    )


def _withdrawal_view(config: Config, order: Order) -> api.Withdrawal:
    arrived = rules.has_succeeded(order)
    error = order.refusal.message if order.refusal else "the money has not arrived yet"
    return api.Withdrawal(
        peer=str(order.provider),
        task_id=order.brief.task_id,
        arrived=arrived,
        keeps_trying=not arrived and order.unfinished,
        error=None if arrived else error,
        **stake(order.quoted.price if order.quoted else None, config.assets),
    )


def _account_to_resolve(db: Db, peer: int, wanted: api.BalanceResolution) -> Account:
    found = [
        account
        for account in accounts.with_peer(db, peer)
        if (account.is_disputed or account.unresolved_since is not None)
        and wanted.side in (None, side_of(account.key))
        and wanted.network in (None, account.key.network)
        and (wanted.asset or account.key.asset).lower() == account.key.asset.lower()
    ]
    if not found:
        raise Refused("wrong_state", "no such balance is unresolved; see `unresolved`")
    if len(found) > 1:
        why = "several balances with this peer are unresolved; give the side, network and asset"
        raise Refused("ambiguous", why)
    return found[0]


def routes(config: Callable[[], Config], journal: Journal, requester: Requester) -> Routes:
    async def page(wanted: PageRequest) -> api.BalancePage:
        found, after = journal.read(
            lambda db: filtered_page(
                partial(accounts.page, db),
                lambda each: not each.is_empty,
                wanted.after,
                wanted.limit,
            )
        )
        views = [_view(config(), account) for account in found]
        return api.BalancePage(views, None if after is None else str(after))

    async def withdraw(request: api.WithdrawRequest) -> api.Withdrawals:
        withdrawals = await requester.balances.withdraw(peer_id(config(), request.peer))
        return api.Withdrawals([_withdrawal_view(config(), order) for order in withdrawals])

    async def resolve(wanted: api.BalanceResolution) -> api.BalanceView:
        peer = peer_id(config(), wanted.peer)

        def record(db: Db) -> Account:
            account = _account_to_resolve(db, peer, wanted)
            asset = config().assets.find(account.key.network, account.key.asset)
            try:
                balance = (amount_of(asset) if asset else amount)(wanted.balance)
            except ValueError as error:
                raise Refused("bad_request", f"the balance {error}") from None
            accounts.save(db, resolved := account.resolved(balance, requester.orders.now()))
            return resolved

        view = _view(config(), await journal.write(record))
        log.info("the operator resolved a balance", extra=logs.fields(peer=peer, price=view.shown))
        requester.balances.resume()
        return view

    return [
        Route(api.LIST, page, read_only_handler=page),
        Route(api.WITHDRAW, withdraw),
        Route(api.RESOLVE, resolve),
    ]
