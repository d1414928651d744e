"""Profiles and their money."""

import re

from tallynode.config.market import NAME, NAME_RULE
from tallynode.journal import meta
from tallynode.journal import payouts as treasury
from tallynode.journal.market import ledger
from tallynode.journal.market.records import OUTSIDE, Account, Transfer
from tallynode.journal.values import Owner
from tallynode.node.market import views
from tallynode.node.market.context import Visit, cursor, window
from tallynode.node.market.payouts import owe
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as ask
from tallynode.wire.admin.market_requests import MAX_PAGE
from tallynode.wire.admin.market_views import Info, LinePage, PayoutPage, ProfilePage, ProfileView
from tallynode.wire.json_codec import MAX_U64
from tallynode.wire.payments.x402 import MAX_AMOUNT


def owner_named(name: str) -> Owner:
    """A node id, or the name of a local account."""
    if re.fullmatch("[0-9]+", name):
        if int(name) > MAX_U64:
            raise Refused("bad_request", f"{name} is too large for a node id")
        return Owner.peer(int(name))
    if not NAME.fullmatch(name.lower()):
        raise Refused("bad_request", f"an owner is a node id, or a local name of {NAME_RULE}")
    return Owner("local", name.lower().encode())


def info(visit: Visit, request: ask.Request) -> Info:
    return Info(visit.settings.network, visit.settings.asset, visit.settings.review_secs)


def add_profile(visit: Visit, request: ask.AddProfile) -> ProfileView:
    if not request.name.isascii() or not NAME.fullmatch(name := request.name.lower()):
        raise Refused("bad_request", f"a profile's name has {NAME_RULE}")
    owner = visit.caller or Owner("local", name.encode())
    if request.owner is not None and (named := owner_named(request.owner)) != owner:
        visit.require_operator("give a profile to another owner")
        owner = named
    if ledger.profile(visit.db, name) is not None:
        raise Refused("name_taken", f"this market already has a profile {name!r}")
    ledger.add_profile(visit.db, name, owner)
    return views.profile(visit.profile(name))


def profiles(visit: Visit, request: ask.ListProfiles) -> ProfilePage:
    found = ledger.profiles(visit.db, visit.caller, request.after, MAX_PAGE)
    last = found[-1].name if len(found) == MAX_PAGE else None
    return ProfilePage([views.profile(it) for it in found], last)


def balance(visit: Visit, request: ask.AsProfile) -> ProfileView:
    return views.profile(visit.actor(request.actor))


def _positive(amount: str) -> int:
    if not 0 < int(amount) <= MAX_AMOUNT:
        raise Refused("bad_request", "the amount must be from 1 to 2^128 - 1")
    return int(amount)


def deposit(visit: Visit, request: ask.Deposit) -> ProfileView:
    visit.require_operator("deposit")
    to = Account(visit.profile(request.name).name, "available")
    visit.book(
        Transfer("deposit", visit.new_id("deposit:"), OUTSIDE, to, _positive(request.amount))
    )
    return views.profile(visit.profile(request.name))


def withdraw(visit: Visit, request: ask.Withdraw) -> ProfileView:
    source = Account(visit.actor(request.actor).name, "available")
    amount = _positive(request.amount)
    visit.book(transfer := Transfer("withdrawal", visit.new_id("payout:"), source, OUTSIDE, amount))
    owe(visit, transfer, request.to)
    return views.profile(visit.profile(request.actor))


def reopen(visit: Visit, request: ask.Request) -> Info:
    visit.require_operator("reopen withdrawals")
    meta.drop(visit.db, meta.PAYOUTS_HELD)
    return info(visit, request)


def statement(visit: Visit, request: ask.Statement) -> LinePage:
    name = visit.actor(request.actor).name
    rows = [(it.number, it) for it in ledger.statement(visit.db, name, *window(request.after))]
    return LinePage([views.line(booking, name) for _, booking in rows], cursor(rows))


def payouts(visit: Visit, request: ask.ListPayouts) -> PayoutPage:
    visit.require_operator("list payouts")
    rows = [(it.number, it) for it in ledger.payouts(visit.db, *window(request.after))]
    items = [
        views.payout(it, visit.profile(it.transfer.source.profile or ""), sent)
        for _, it in rows
        for sent in [treasury.payout(visit.db, it.transfer.reference)]
    ]
    return PayoutPage(items, cursor(rows))
