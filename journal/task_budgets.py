"""The budgets of sold tasks that buy from others, and what was spent for tasks that were refunded.

A task gets a row with its first purchase, and the row is `open` until the task and its purchases
have ended. After that the row stays only if the task was refunded, and only for that day.

A purchase is an ordinary order. Its task id begins with the admission id of the task that made it.
"""

from sqlite3 import Connection

from attrs import frozen

from tallynode.journal.admissions import Admission, Key
from tallynode.journal.values import Money, Owner

PREFIX = "for-task:"

FORMAT_4 = """
CREATE TABLE task_budget (
    admission_id TEXT PRIMARY KEY,
    admission INTEGER NOT NULL REFERENCES admission,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    amount TEXT NOT NULL,
    closed_on INTEGER
) WITHOUT ROWID;
CREATE INDEX purchase_for_task ON purchase (task_id) WHERE task_id GLOB 'for-task:*';
"""

_JOINED = "task_budget b JOIN admission a ON a.id = b.admission"


@frozen
class Exposure:
    """How much of one asset a service has spent, or may spend, for tasks that bring no income."""

    lost: int  # Spent for tasks that ended refunded today.
    at_risk: int  # The budgets of the tasks that have not ended.


def purchase_prefix(admission_id: str) -> str:
    return f"{PREFIX}{admission_id}:"


def parent_of(task_id: str) -> str | None:
    """Return the admission id of the task for which an order was placed, if there is one."""
    return task_id.removeprefix(PREFIX).partition(":")[0] if task_id.startswith(PREFIX) else None


def open_budget(db: Connection, parent: Admission, budget: Money, today: int) -> None:
    db.execute("DELETE FROM task_budget WHERE closed_on < ?", (today,))
    db.execute(
        "INSERT OR IGNORE INTO task_budget SELECT ?, id, ?, ?, ?, NULL FROM admission"
        " WHERE owner_kind = ? AND owner_id = ? AND task_id = ?",
        (
            *(parent.admission_id, budget.network, budget.asset, budget.amount),
            *(parent.owner.kind, parent.owner.id, parent.task_id),
        ),
    )


def budget_of(db: Connection, admission_id: str) -> Money | None:
    """Return the budget of a task, if the task has begun to buy and is still running."""
    rows = db.execute(
        f"SELECT network, asset, amount FROM {_JOINED}"
        " WHERE admission_id = ? AND closed_on IS NULL AND phase = 'running'",
        (admission_id,),
    ).fetchall()
    return Money(*rows[0]) if rows else None


def close_budget(db: Connection, admission_id: str, lost: int, today: int) -> None:
    """Record what was spent for a task that was refunded. `lost` is 0 for any other task."""
    if lost:
        query = "UPDATE task_budget SET amount = ?, closed_on = ? WHERE admission_id = ?"
        db.execute(query, (str(lost), today, admission_id))
    else:
        db.execute("DELETE FROM task_budget WHERE admission_id = ?", (admission_id,))


def open_keys(db: Connection) -> list[Key]:
    query = f"SELECT owner_kind, owner_id, task_id FROM {_JOINED} WHERE closed_on IS NULL"
    return [(Owner(kind, id_), task_id) for kind, id_, task_id in db.execute(query)]


def exposure(db: Connection, service: str, unit: Money, today: int) -> Exposure:
    rows = db.execute(
        f"SELECT amount, closed_on IS NULL FROM {_JOINED} WHERE +service = ? AND network = ?"
        " AND asset = ? AND (closed_on IS NULL OR closed_on >= ?)",
        (service, unit.network, unit.asset, today),
    ).fetchall()
    return Exposure(
        lost=sum(int(amount) for amount, is_open in rows if not is_open),
        at_risk=sum(int(amount) for amount, is_open in rows if is_open),
    )
