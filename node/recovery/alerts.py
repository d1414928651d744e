"""Telling the operator that an entry has appeared in an unresolved queue."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from tallynode.config.model import Config
from tallynode.config.tokens import Assets
from tallynode.journal import admissions, orders
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.writer import Journal
from tallynode.node.executors.launcher import Launcher, NoAnswer
from tallynode.node.market import payouts
from tallynode.node.recovery import unresolved
from tallynode.wire.json_codec import encode

log = logging.getLogger(__name__)

LOOK_EVERY_SECS = 1.0
RETRY_SECS = 30.0


def _keys(db: Db, now: int) -> set[Hashable]:
    owed = (it.id for it in payouts.overdue(db, now))
    return {*admissions.queued_keys(db, now), *orders.queued_keys(db, now), *owed}


def _announcement(db: Db, keys: set[Hashable], now: int, assets: Assets) -> bytes:
    sold = [
        unresolved.task_entry(it, now, assets)
        for it in admissions.queued(db, now)
        if it.key in keys
    ]
    bought = [
        unresolved.order_entry(it, now, assets) for it in orders.queued(db, now) if it.key in keys
    ]
    owed = [it for it in payouts.payout_entries(db, now, assets) if it.id in keys]
    return encode({"tasks": sold, "orders": bought, **({"payouts": owed} if owed else {})})


async def raise_alerts(
    journal: Journal, launcher: Launcher, now_ns: Callable[[], int], config: Callable[[], Config]
) -> NoReturn:
    """Run `on_unresolved` with the new entries, until it takes them. A restart tells of all."""
    told: set[Hashable] = set()
    seen: set[Hashable] = set()
    while True:
        await trio.sleep(LOOK_EVERY_SECS)
        if (command := config().on_unresolved) is None:
            continue
        with suppress(JournalUnavailable):
            now = now_ns()
            queued = journal.read(partial(_keys, now=now))
            # Seen twice, so that a refund which is confirmed at once wakes nobody.
            new, seen, told = (queued & seen) - told, queued, told & queued
            if not new:
                continue
            news = journal.read(partial(_announcement, keys=new, now=now, assets=config().assets))
            if await _tell(launcher, command, str(config().directory), news):
                told |= new
            else:
                await trio.sleep(RETRY_SECS)


async def _tell(launcher: Launcher, command: tuple[str, ...], directory: str, news: bytes) -> bool:
    try:
        answer = await launcher.ask(command, directory, news)
    except NoAnswer as error:
        log.error("on_unresolved gave no answer, and will be run again: %s", error)
        return False
    if not answer.ok:
        log.error("on_unresolved failed, and will be run again: %r", answer.text)
    return answer.ok
