"""The operations on profiles and their balances."""

import re

from tallynode.config.market import NAME, NAME_RULE
from tallynode.journal import meta
from tallynode.journal.market import directory, ledger
from tallynode.journal.market.directory import DirectoryEntry
from tallynode.journal.market.ledger import OUTSIDE, Account, Transfer
from tallynode.journal.payouts import payout as find_payout
from tallynode.journal.values import Owner
from tallynode.node.market import views
from tallynode.node.market.context import MarketContext, page_bounds, paged
from tallynode.node.market.payouts import ask_to_cancel, queue_payout, record_as_sent
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin.market_requests import MAX_PAGE
from tallynode.wire.admin.market_views import (
    Info,
    LinePage,
    PayoutPage,
    PayoutState,
    ProfilePage,
    ProfileView,
)
from tallynode.wire.json_codec import MAX_U64
from tallynode.wire.payments.units import MAX_AMOUNT


def owner_named(name: str) -> Owner:
    """Parse an owner, which is written as a node id or as the name of a local account."""
    if re.fullmatch("[0-9]+", name):
        if int(name) > MAX_U64:
            raise Refused("bad_request", f"{name} is too large for a node id")
        return Owner.peer(int(name))
    if not NAME.fullmatch(name.lower()):
        raise Refused("bad_request", f"an owner is a node id, or a local name of {NAME_RULE}")
    return Owner("local", name.lower().encode())


def info(context: MarketContext, request: requests.Request) -> Info:
    settings = context.settings
    return Info(settings.network, settings.asset, settings.review_secs, settings.work_secs)


def add_profile(context: MarketContext, request: requests.AddProfile) -> ProfileView:
    if not request.name.isascii() or not NAME.fullmatch(name := request.name.lower()):
        raise Refused("bad_request", f"a profile's name has {NAME_RULE}")
    owner = context.caller or Owner("local", name.encode())
    if request.owner is not None and (named := owner_named(request.owner)) != owner:
        context.require_operator("give a profile to another owner")
        owner = named
    if ledger.profile(context.db, name) is not None:
        raise Refused("name_taken", f"this market already has a profile {name!r}")
    ledger.add_profile(context.db, name, owner)
    directory.save(context.db, DirectoryEntry(name))
    return views.profile(context.profile(name))


def profiles(context: MarketContext, request: requests.ListProfiles) -> ProfilePage:
    found = ledger.profiles(context.db, context.caller, request.after, MAX_PAGE + 1)
    last = found[MAX_PAGE - 1].name if len(found) > MAX_PAGE else None
    return ProfilePage([views.profile(profile) for profile in found[:MAX_PAGE]], last)


def balance(context: MarketContext, request: requests.AsProfile) -> ProfileView:
    return views.profile(context.actor(request.actor))


def _positive(amount: str) -> int:
    if not 0 < int(amount) <= MAX_AMOUNT:
        raise Refused("bad_request", "the amount must be from 1 to 2^128 - 1")
    return int(amount)


def deposit(context: MarketContext, request: requests.Deposit) -> ProfileView:
    context.require_operator("deposit")
    account = Account(context.profile(request.name).name, "available")
    context.transfer(
        Transfer("deposit", context.new_id("deposit:"), OUTSIDE, account, _positive(request.amount))
    )
    return views.profile(context.profile(request.name))


def withdraw(context: MarketContext, request: requests.Withdraw) -> ProfileView:
    source = Account(context.actor(request.actor).name, "available")
    amount = _positive(request.amount)
    transfer = Transfer("withdrawal", context.new_id("payout:"), source, OUTSIDE, amount)
    context.transfer(transfer)
    queue_payout(context, transfer, request.to)
    return views.profile(context.profile(request.actor))


def cancel_payout(context: MarketContext, request: requests.CancelPayout) -> PayoutState:
    context.require_operator("cancel a payout")
    payout = ask_to_cancel(context, request.payout)
    return PayoutState(payout.id, views.payout_state(payout))


def record_payout(context: MarketContext, request: requests.RecordPayout) -> PayoutState:
    context.require_operator("record a payout as sent")
    payout = record_as_sent(context, request.payout, request.transaction)
    return PayoutState(payout.id, views.payout_state(payout))


def reopen(context: MarketContext, request: requests.Request) -> Info:
    context.require_operator("reopen withdrawals")
    meta.drop(context.db, meta.PAYOUTS_HELD)
    return info(context, request)


def statement(context: MarketContext, request: requests.Statement) -> LinePage:
    name = context.actor(request.actor).name
    found = ledger.statement(context.db, name, *page_bounds(request.after))
    entries, cursor = paged([(entry.number, entry) for entry in found])
    return LinePage([views.statement_line(context, entry, name) for entry in entries], cursor)


def payouts(context: MarketContext, request: requests.ListPayouts) -> PayoutPage:
    context.require_operator("list payouts")
    found = ledger.withdrawals(context.db, *page_bounds(request.after))
    entries, cursor = paged([(entry.number, entry) for entry in found])
    items = [
        views.payout(entry, context.profile(entry.transfer.source.profile or ""), payout)
        for entry in entries
        for payout in [find_payout(context.db, entry.transfer.reference)]
    ]
    return PayoutPage(items, cursor)
