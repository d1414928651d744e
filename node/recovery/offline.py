"""What is done to a node's directory while no daemon runs."""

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
from tallynode.config.template import template
from tallynode.journal import admissions, database, meta, orders, peers
from tallynode.journal import backup as copies
from tallynode.journal.database import Db
from tallynode.journal.writer import offline_snapshot
from tallynode.node.provider import events as sale
from tallynode.node.provider import lifecycle as selling
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.store import Transaction
from tallynode.node.recovery import market
from tallynode.node.recovery.audit import audit
from tallynode.node.requester import events as purchase
from tallynode.node.requester import lifecycle as buying
from tallynode.node.support.errors import Refused
from tallynode.wire.identity import KEY_BYTES, Identity

_FILES = (layout.CONFIG, layout.IDENTITY_KEY, layout.MESH_KEY, layout.JOURNAL)


def _new_seed() -> bytes:
    while True:
        seed = os.urandom(KEY_BYTES)
        # Net would read the pingwaves of such a node as packets.
        if Identity.from_seed(seed).node_id & 0xFFFF != 0x4E45:
            return seed


def init(directory: Path, listen: str, seed: bytes | None, psk: bytes | None) -> Identity:
    # Whatever is left of an earlier node stops us: a new journal beside an old key forgets.
    leftovers = (*_FILES, database.log_of(Path(layout.JOURNAL)).name)
    if found := [name for name in leftovers if os.path.lexists(directory / name)]:
        message = f"{directory} already holds {', '.join(found)}\nNothing was changed."
        raise Refused("already_exists", message)
    try:
        text = template(str(listen_address(listen)))
    except ValueError as error:
        raise ConfigError(directory / layout.CONFIG, "node.listen", str(error)) from None
    seed = seed or _new_seed()
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        database.create(directory / layout.JOURNAL)
        write_key(directory / layout.IDENTITY_KEY, seed)
        write_key(directory / layout.MESH_KEY, psk or os.urandom(KEY_BYTES))
        with open(directory / layout.CONFIG, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise Refused("cannot_write", f"{error.filename or directory}: {error.strerror}") from None
    return Identity.from_seed(seed)


def check(config_path: Path) -> Config:
    config = load(config_path)
    Catalog(config)
    return config


def claim_journal(db: Db, config: Config) -> None:
    """Payments and proofs are bound to a key, so another one could not finish them."""
    ours, recorded = config.identity.entity_id, meta.get(db, meta.ENTITY)
    if recorded == ours:
        return
    if recorded is not None and (admissions.page(db, 0, 1) or orders.page(db, 0, 1)):
        cause = "is not the key under which this journal was written; put that key back"
        raise ConfigError(config.directory / layout.IDENTITY_KEY, None, cause)
    meta.put(db, meta.ENTITY, ours)


def verify(directory: Path) -> dict[str, Any]:
    with offline_snapshot(directory / layout.JOURNAL) as db:
        return msgspec.structs.asdict(audit(db))


def require_new(file: Path) -> None:
    if os.path.lexists(file):
        raise Refused("already_exists", f"{file} already exists; a backup overwrites nothing")
    if not file.parent.is_dir():
        raise Refused("no_such_directory", f"{file.parent} is not a directory; make it first")


def backup(directory: Path, file: Path) -> dict[str, Any]:
    require_new(file)
    with offline_snapshot(directory / layout.JOURNAL) as db:
        return {"file": str(file), "bytes": copies.backup(db, file, time.time_ns())}


def quarantine(db: Db, now: int) -> dict[str, Any]:
    """Queue everything that was unfinished: the copy cannot know what became of it."""
    tasks = [it for it in admissions.everything(db) if selling.is_unfinished(it)]
    for task in tasks:
        if not task.restored:
            Transaction(db, now).apply(task, sale.Restored())
    market.quarantine(db, now)
    peers.drop_contacts(db)
    bought = orders.unfinished(db)
    for order in bought:
        if not order.restored:
            orders.save(db, order, buying.step(order, purchase.Restored(), now))
    return {"tasks": len(tasks), "orders": len(bought)}


def restore(directory: Path, file: Path) -> dict[str, Any]:
    now = time.time_ns()
    path = directory / layout.JOURNAL
    queued, previous = copies.restore(file, path, lambda db: quarantine(db, now), now)
    return queued | {"previous": previous and str(previous)}
