"""Making a backup's market safe to run: anything may have happened to an open task since."""

from tallynode.journal import meta
from tallynode.journal.database import Db
from tallynode.journal.market import tasks
from tallynode.journal.market.tasks import ThreadEntry
from tallynode.node.market import rules, runs

RESTORED = "The market was restored from a backup. What happened here after the backup is lost."


def quarantine(db: Db, now: int) -> None:
    """No agent starts what it may have run, and no deadline accepts what may be in dispute."""
    if meta.get(db, meta.MARKET_UNIT) is not None:
        meta.put(db, meta.PAYOUTS_HELD, now)
    for old in [it for it in tasks.everything(db) if it.phase not in rules.ENDED]:
        agent = "barred" if old.agent in (None, "countered") else old.agent
        new = rules.advanced(old, now, agent=agent, review_by=None)
        text = f"{RESTORED} {runs.INTERRUPTED}" if agent == "started" else RESTORED
        tasks.save(
            db,
            new,
            ThreadEntry(number=new.version, at=now, author=None, action="message", text=text),
        )
