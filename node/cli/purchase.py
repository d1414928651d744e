"""What buying one task and buying a batch have in common."""

import os

from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.format import Record

ANY = "any"  # In place of a peer: the daemon chooses one.
TICK_SECS = 0.5  # Between redrawings of the progress line, while nothing happens.


def new_task_id() -> str:
    return os.urandom(16).hex()


def succeeded(order: Record, wait: bool) -> bool:
    return order["state"] == "completed" if wait else bool(order.get("accepted"))


def without_order(task_id: str, why: Failure) -> Record:
    # A script may take `refused` to mean that no money moved, so doubt must not say it.
    in_doubt = why.exit_status is Exit.NO_DAEMON or why.code in ("internal_error", "interrupted")
    return {
        "task_id": task_id,
        "state": "unknown" if in_doubt else "refused",
        "result_ref": None,
        "error": why.detail,
        "code": why.code,
    }


def interrupted() -> Failure:
    return Failure("interrupted", "stopped by Ctrl-C")
