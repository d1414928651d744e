"""Joins each operation that wire/admin/market.py declares to the function that performs it."""

from collections.abc import Callable
from typing import Any, TypeVar

from tallynode.node.market import accounts, directory, files, listings, tasks
from tallynode.node.market.context import MarketContext
from tallynode.wire.admin import market as declared
from tallynode.wire.admin.market_requests import Request

P = TypeVar("P", bound=Request)
R = TypeVar("R")


class Operation(declared.MarketOperation[P, R]):
    """A declared operation, together with the function that performs it."""

    def __init__(
        self, of: declared.MarketOperation[P, R], run: Callable[[MarketContext, P], R]
    ) -> None:
        super().__init__(of.name, of.params, of.reply, of.summary, of.writes)
        self.run = run


INFO = Operation(declared.INFO, accounts.info)
ADD_PROFILE = Operation(declared.ADD_PROFILE, accounts.add_profile)
PROFILES = Operation(declared.PROFILES, accounts.profiles)
SET_PROFILE = Operation(declared.SET_PROFILE, directory.set_profile)
PROVIDERS = Operation(declared.PROVIDERS, directory.search)
PROVIDER = Operation(declared.PROVIDER, directory.show)
ATTENTION = Operation(declared.ATTENTION, tasks.attention)
BALANCE = Operation(declared.BALANCE, accounts.balance)
STATEMENT = Operation(declared.STATEMENT, accounts.statement)
DEPOSIT = Operation(declared.DEPOSIT, accounts.deposit)
WITHDRAW = Operation(declared.WITHDRAW, accounts.withdraw)
PAYOUTS = Operation(declared.PAYOUTS, accounts.payouts)
CANCEL_PAYOUT = Operation(declared.CANCEL_PAYOUT, accounts.cancel_payout)
RECORD_PAYOUT = Operation(declared.RECORD_PAYOUT, accounts.record_payout)
REOPEN = Operation(declared.REOPEN, accounts.reopen)
POST = Operation(declared.POST, listings.post)
SEARCH = Operation(declared.SEARCH, listings.search)
LISTING = Operation(declared.LISTING, listings.show)
APPLY = Operation(declared.APPLY, listings.apply)
UNLIST = Operation(declared.UNLIST, listings.unlist)
HIRE = Operation(declared.HIRE, tasks.hire)
DO = Operation(declared.DO, tasks.do)
RATE = Operation(declared.RATE, tasks.rate)
STAGE_FILE = Operation(declared.STAGE_FILE, files.stage)
SHOW = Operation(declared.SHOW, tasks.show)
FETCH = Operation(declared.FETCH, files.fetch)
INBOX = Operation(declared.INBOX, tasks.inbox)
TASKS = Operation(declared.TASKS, tasks.list_tasks)

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    *(INFO, ADD_PROFILE, PROFILES, BALANCE, STATEMENT, DEPOSIT, WITHDRAW, PAYOUTS, REOPEN),
    *(CANCEL_PAYOUT, RECORD_PAYOUT),
    *(POST, SEARCH, LISTING, APPLY, UNLIST),
    *(SET_PROFILE, PROVIDERS, PROVIDER),
    *(HIRE, DO, RATE, STAGE_FILE, SHOW, FETCH, INBOX, TASKS, ATTENTION),
)
