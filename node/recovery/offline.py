"""The commands that work on a node's directory with no daemon: init, verify, backup, restore."""

import os
import time
from pathlib import Path
from typing import Any

import msgspec

from tallynode.config import layout
from tallynode.config.addresses import listen_address
from tallynode.config.errors import ConfigError
from tallynode.config.keys import write_key
from tallynode.config.load import load
from tallynode.config.model import Config
from tallynode.config.roster_file import read_state, write_state
from tallynode.config.template import template
from tallynode.journal import admissions, database, meta, orders, peers
from tallynode.journal import backup as journal_backup
from tallynode.journal.database import Db
from tallynode.journal.market import tasks as market_tasks
from tallynode.journal.writer import offline_snapshot
from tallynode.node.market import rules as market_rules
from tallynode.node.market import runs
from tallynode.node.provider import events as sale
from tallynode.node.provider import lifecycle as selling
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.store import Transaction
from tallynode.node.recovery import balances
from tallynode.node.recovery.backup import (
    damaged_artifacts,
    require_safe_destination,
    restore_artifacts,
    write_backup,
)
from tallynode.node.requester import events as purchase
from tallynode.node.requester import lifecycle as buying
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.maintenance import Audit, BackupReply
from tallynode.wire.identity import KEY_BYTES, Identity
from tallynode.wire.members.state import new_mesh

_FILES = (layout.CONFIG, layout.IDENTITY_KEY, layout.MESH_KEY, layout.JOURNAL)
_MESH_FILES = (layout.ROTATED_MESH_KEY, layout.ROSTER)
_RESTORED = "The market was restored from a backup. What happened here after the backup is lost."


def _new_seed() -> bytes:
    while True:
        seed = os.urandom(KEY_BYTES)
        # A pingwave begins with its sender's node id. If that id began with the magic number of a
        # packet, Net would mistake the node's pingwaves for packets.
        if Identity.from_seed(seed).node_id & 0xFFFF != 0x4E45:
            return seed


def init(directory: Path, listen: str, seed: bytes | None, psk: bytes | None) -> Identity:
    """Create the journal, keys and config of a new node. A key that is None is generated.

    A node that generates the mesh key owns the new mesh.
    """
    # Any file of an earlier node is refused. With a new journal beside its old key, that node would
    # forget which tasks it has run and which were paid.
    leftovers = (*_FILES, *_MESH_FILES, database.log_of(Path(layout.JOURNAL)).name)
    if found := [name for name in leftovers if os.path.lexists(directory / name)]:
        message = f"{directory} already holds {', '.join(found)}\nNothing was changed."
        raise Refused("already_exists", message)
    try:
        text = template(str(listen_address(listen)))
    except ValueError as error:
        raise ConfigError(directory / layout.CONFIG, "node.listen", str(error)) from None
    seed = seed or _new_seed()
    identity = Identity.from_seed(seed)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        database.create(directory / layout.JOURNAL)
        write_key(directory / layout.IDENTITY_KEY, seed)
        if psk is None:
            state = new_mesh(identity, os.urandom(KEY_BYTES), time.time_ns())
            write_state(directory, state)
            psk = state.key
        write_key(directory / layout.MESH_KEY, psk)
        with open(directory / layout.CONFIG, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Refused("cannot_write", f"{error.filename or directory}: {error.strerror}") from None
    return identity


def check(config_path: Path) -> Config:
    """Load a config, and raise ConfigError if a daemon could not offer its services."""
    config = load(config_path)
    Catalog(config)
    read_state(config.directory, config.psk)
    return config


def claim_journal(db: Db, config: Config) -> None:
    """Bind the journal to this node's identity, or raise ConfigError if it belongs to another.

    Payments and proofs are bound to a key, so a node with another key could not finish them.
    """
    own_key, recorded = config.identity.entity_id, meta.get(db, meta.ENTITY)
    if recorded == own_key:
        return
    if recorded is not None and (admissions.page(db, 0, 1) or orders.page(db, 0, 1)):
        cause = "is not the key under which this journal was written; put that key back"
        raise ConfigError(config.directory / layout.IDENTITY_KEY, None, cause)
    meta.put(db, meta.ENTITY, own_key)


def verify(directory: Path) -> Audit:
    # The audit imports most of the node, which `init`, `check` and `doctor` should not wait for.
    from tallynode.node.recovery.audit import audit, report_artifacts

    with offline_snapshot(directory / layout.JOURNAL) as db:
        result = audit(db)
        if result.ok:
            report_artifacts(result, damaged_artifacts(db, directory, time.time_ns()))
        return result


def backup(directory: Path, file: Path, *, with_artifacts: bool = True) -> BackupReply:
    require_safe_destination(directory, file)
    with offline_snapshot(directory / layout.JOURNAL) as db:
        return write_backup(db, directory, file, time.time_ns(), with_artifacts=with_artifacts)


def quarantine(db: Db, now: int) -> dict[str, Any]:
    """Put every unfinished task and order of a backup in the unresolved queue.

    The backup cannot show whether they have since been paid, run or refunded.
    """
    tasks = [task for task in admissions.everything(db) if selling.is_unfinished(task)]
    for task in tasks:
        if not task.restored:
            Transaction(db, now).apply(task, sale.Restored())
    meta.put(db, meta.RESTORED_AT, now)
    _quarantine_market(db, now)
    balances.quarantine(db, now)
    peers.drop_contacts(db)
    bought = list(orders.unfinished(db))
    for order in bought:
        if not order.restored:
            orders.save(db, order, buying.step(order, purchase.Restored(), now))
    return {"tasks": len(tasks), "orders": len(bought)}


def _quarantine_market(db: Db, now: int) -> None:
    """Stop everything that a backup's market would do automatically with its open tasks.

    An agent may have run a task since the backup, and delivered work may have been disputed. So no
    agent starts a task, no deadline passes, and withdrawals wait for the operator.
    """
    if meta.get(db, meta.MARKET_UNIT) is not None:
        meta.put(db, meta.PAYOUTS_HELD, now)
    open_tasks = [
        task for task in market_tasks.everything(db) if task.phase not in market_rules.ENDED
    ]
    for task in open_tasks:
        agent = "barred" if task.agent in (None, "countered") else task.agent
        new = market_rules.advanced(
            task, now, agent=agent, review_by=None, due_at=None, overdue=False
        )
        text = f"{_RESTORED} {runs.INTERRUPTED}" if agent == "started" else _RESTORED
        entry = market_tasks.ThreadEntry(
            number=new.version, at=now, author=None, action="message", text=text
        )
        market_tasks.save(db, new, entry)


class RestoreReport(msgspec.Struct):
    """How many tasks and orders a restore has queued, and where the replaced journal was kept."""

    tasks: int
    orders: int
    previous: str | None


def restore(directory: Path, file: Path) -> RestoreReport:
    now = time.time_ns()
    path = directory / layout.JOURNAL
    queued, previous = journal_backup.restore(
        file, path, lambda db: quarantine(db, now), now, lambda db: restore_artifacts(db, directory)
    )
    return RestoreReport(**queued, previous=str(previous) if previous else None)
