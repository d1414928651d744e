"""The stored journals, one for each released format, which every later version must open.

`python -m tests.journal.stored` stores a journal of the current format. Run it when that format is
released. It never overwrites a stored journal.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import trio

from tallynode.config.model import MarketSettings
from tallynode.journal import schema
from tallynode.journal.values import Owner
from tallynode.node.market import operations as op
from tallynode.node.settlement.settler import Undecided
from tallynode.wire.a2a.documents import Brief
from tests.support.memory import CollectingSettler, open_cluster, run_seeded, service


def dump_of(format_):
    return Path(__file__).with_name(f"format-{format_}.sql")


def formats():
    """Return the formats that have a stored journal, oldest first."""
    return [n for n in range(schema.OLDEST_FORMAT, schema.FORMAT + 1) if dump_of(n).exists()]


def load(path, format_=None):
    """Write a stored journal to `path`. By default, that is the newest one, fully upgraded."""
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.executescript(dump_of(format_ or formats()[-1]).read_text())
        schema.migrate(db, format_ or schema.FORMAT)
        db.execute("PRAGMA journal_mode = WAL")
    return path


class _Stuck(CollectingSettler):
    async def collect(self, progress):
        raise Undecided("no answer")

    refund = collect


async def trade(cluster, **settings):
    """Leaves one node that has both sold and bought each task, named for the state it is in."""
    services = [service("paid", 25), service("free")]
    other = await cluster.host("other", services).start()
    host = await cluster.host("host", services, dials=[other], **settings).start()
    pairs = (host, other), (other, host)
    await trio.sleep(5)

    async def pay(buyer, seller, task_id):
        await buyer.node.requester.steps.prepare(
            seller.node_id, Brief(task_id, "x", service="paid")
        )
        with trio.move_on_after(1):
            await buyer.node.requester.steps.purchase((seller.node_id, task_id))

    for buyer, seller in pairs:
        operator, owner = seller.node.provider.operator, Owner.peer(buyer.node_id)
        await buyer.buy(seller, "free", "x", "free")
        for task_id in ("completed", "retired", "refunded"):
            await buyer.buy(seller, "paid", "x", task_id)
        await operator.forget((owner, "retired"))
        await operator.refund((owner, "refunded"))
        await buyer.buy(seller, "paid", "lost", "interrupted")
        await buyer.buy(seller, "paid", "sleep:9999", "running", wait=False)
        await buyer.node.requester.steps.prepare(
            seller.node_id, Brief("reserved", "x", service="paid")
        )
        await pay(buyer, seller, "paid")
        await pay(buyer, seller, "owed")
        seller.settler.__class__ = _Stuck
        await operator.refund((owner, "owed"))
        await pay(buyer, seller, "settling")
    return host, other


async def _trade_at_market(market):
    async def ask(operation, key=None, **fields):
        return await market.perform(operation, operation.params(**fields), None, key)

    for name in ("ann", "bob"):
        await ask(op.ADD_PROFILE, name=name)
    await ask(op.DEPOSIT, name="ann", amount="100")
    listing = await ask(op.POST, actor="ann", text="paint a fence", price="5")
    await ask(op.APPLY, actor="bob", listing=listing.id, text="gladly")
    for ending in ("accept", "dispute", "message"):
        task = await ask(op.HIRE, actor="ann", provider="bob", text=ending, price="10")
        for action in ("approve", "artifact", "deliver"):
            await ask(op.DO, actor="bob", task=task.id, action=action, text="x")
        await ask(op.DO, actor="ann", task=task.id, action=ending, text="x")
    await ask(op.WITHDRAW, "key", actor="bob", amount="3")


def _statements(db):
    """`iterdump` cannot write a full-text index that loads, so that is made anew."""
    for statement in db.iterdump():
        if "listing_words" not in statement and "writable_schema" not in statement:
            yield statement
    yield db.execute(
        "SELECT sql || ';' FROM sqlite_master WHERE name = 'listing_words'"
    ).fetchone()[0]
    for number, text in db.execute("SELECT rowid, quote(text) FROM listing_words"):
        yield f"INSERT INTO listing_words (rowid, text) VALUES ({number}, {text});"


async def _write(directory):
    async with open_cluster(directory) as cluster:
        host, _ = await trade(cluster, market=MarketSettings(review_secs=86400))
        await _trade_at_market(host.node.market)
        await host.crash()
    with closing(sqlite3.connect(host.directory / "journal.db")) as db:
        marks = f"PRAGMA application_id = {schema.APPLICATION_ID};"
        marks += f" PRAGMA user_version = {schema.FORMAT};"
        dump = "\n".join([marks, *_statements(db), ""])
    with dump_of(schema.FORMAT).open("x") as file:  # Mode "x" refuses a file that exists.
        file.write(dump)


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp())
    run_seeded(partial(_write, scratch), 0)
    shutil.rmtree(scratch)
