"""The checks of `verify` that need no lifecycle rules: those of one table, or of two related ones.

Admissions, orders and the market's ledger have further checks in `node/recovery/audit.py`. Every
table must be read by one or the other, and `tests/journal/test_verify.py` fails if one is not.
"""

from collections.abc import Callable, Iterator
from sqlite3 import Connection
from typing import Any

from tallynode.journal import high_water, meta
from tallynode.journal.conversations import Turn
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import ThreadEntry
from tallynode.journal.payouts import Payout
from tallynode.journal.peers import Contact
from tallynode.journal.values import NEVER
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import load


def _not_amount(column: str) -> str:
    return f"(typeof({column}) != 'text' OR {column} = '' OR {column} GLOB '*[^0-9]*')"


def _not_node_id(column: str) -> str:
    return f"(typeof({column}) != 'blob' OR length({column}) != 8)"


# Each entry has a table, an SQL condition that selects its faulty rows, and their fault.
_FAULTY_ROWS = (
    (
        "meta",
        f"name IN ('{meta.ENTITY}', '{meta.MARKET_UNIT}', '{meta.MARKET_QUOTA}')"
        f" AND typeof(value) != 'blob' OR name = '{meta.ENTITY}' AND length(value) != 32",
        "a value of the wrong kind",
    ),
    (
        "launch",
        "admission IN (SELECT id FROM admission WHERE phase IN ('reserved', 'settling', 'paid'))",
        "a task that has not been claimed",
    ),
    (
        "output",
        "typeof(data) != 'blob' OR admission NOT IN (SELECT admission FROM launch)"
        " OR (SELECT phase FROM admission WHERE id = output.admission) = 'retired'",
        "the result of a task that never ran or is retired",
    ),
    ("credited", "transaction_id != lower(transaction_id)", "a hash that is not in lower case"),
    ("refund_budget", _not_amount("drawn"), "an invalid amount"),
    ("refunded_time", "typeof(secs) != 'real' OR secs <= 0", "a time that is not positive"),
    (
        "task_budget",
        f"{_not_amount('amount')} OR admission NOT IN (SELECT admission FROM launch)",
        "an invalid amount, or a task that never ran",
    ),
    ("outflow", f"{_not_amount('amount')} OR length(nonce) != 66", "an invalid amount or nonce"),
    (
        "prepaid_account",
        f"{_not_node_id('peer')} OR {_not_amount('in_transit')} OR {_not_amount('running')}"
        " OR role NOT IN ('provider', 'requester') OR undecided < 0",
        "an invalid peer, role or figure",
    ),
    ("spend", f"{_not_amount('total')} OR {_not_amount('carried')}", "an invalid amount"),
    (
        "choice",
        f"{_not_node_id('provider')} OR abandoned NOT IN (0, 1) OR taken NOT IN (0, 1)",
        "an invalid provider or flag",
    ),
    (
        "provider_record",
        f"{_not_node_id('provider')} OR refunds < 0 OR completed_ms < 0 OR recent GLOB '*[^cf]*'",
        "an invalid provider, total or outcome",
    ),
    (
        "artifact",
        "file = '' OR file GLOB '*[^0-9a-f]*' OR state = 'whole' AND synced != size"
        " OR state IN ('partial', 'whole') AND coalesce(length(digest), 0) != 64",
        "a name, size or hash that does not fit its state",
    ),
    ("artifact_hold", "typeof(slot) != 'integer' OR slot < -1", "an invalid slot"),
    (
        "conversation",
        "number != 0 AND NOT EXISTS (SELECT 1 FROM conversation c WHERE c.task = conversation.task"
        " AND c.number = conversation.number - 1 AND c.client = conversation.client)",
        "a message that does not follow an earlier one of the same client",
    ),
    ("conversation_text", "key NOT IN (SELECT key FROM conversation)", "a text without a message"),
    ("task_claim", "task_id = '' OR typeof(client) != 'text'", "an invalid task id or client"),
    ("peer_pin", _not_node_id("node_id"), "an invalid node id"),
    (
        "listing",
        "(state = 'open') != (number IN (SELECT rowid FROM listing_words))",
        "a listing whose place in the search index does not follow from its state",
    ),
    ("listing_words", "rowid NOT IN (SELECT number FROM listing)", "words without a listing"),
    (
        "running_balance",
        "transfer NOT IN (SELECT id FROM transfer)",
        "a balance without a ledger entry",
    ),
    (
        "directory",
        "rank IS NULL OR rank NOT IN (SELECT rowid FROM directory_words)",
        "a profile that is not in the search index",
    ),
    ("directory_words", "rowid NOT IN (SELECT rank FROM directory)", "words without a profile"),
    (
        "deal_file",
        f"kept_until = {NEVER} AND file NOT IN (SELECT file FROM artifact WHERE state = 'whole')",
        "a file that an open market task needs and that is gone",
    ),
    (
        "held_result",
        "(SELECT phase FROM deal WHERE id = held_result.deal) != 'paused'",
        "a result that is held although its task is not paused",
    ),
    (
        "market_request",
        "length(fingerprint) != 32 OR typeof(reply) != 'blob'",
        "an invalid fingerprint or reply",
    ),
)

# Each entry has a table, the record in its `body`, SQL expressions over its other columns, and a
# function that derives the values of those expressions from the record.
_RECORDS: tuple[tuple[str, type, str, Callable[[Any], tuple[object, ...]]], ...] = (
    ("payout", Payout, "id", lambda payout: (payout.id,)),
    (
        "conversation",
        Turn,
        "key, task, number, context",
        lambda turn: (turn.key, turn.task, turn.number, turn.context),
    ),
    ("peer_contact", Contact, "length(node_id)", lambda contact: (8,)),
    (
        "listing",
        Listing,
        "id, client, state",
        lambda listing: (listing.id, listing.client, listing.state),
    ),
    (
        "entry",
        ThreadEntry,
        "number, length(artifact)",
        lambda entry: (entry.number, None if entry.artifact_ref else entry.artifact_bytes),
    ),
)


def _rows(count: int, table: str) -> str:
    return f"table {table} has {count} {'row' if count == 1 else 'rows'}"


def _disagrees(row: tuple[Any, ...], kind: type, columns_of: Callable[[Any], object]) -> bool:
    try:
        return columns_of(load(row[0], kind)) != row[1:]
    except (Malformed, TypeError):
        return True


def problems(db: Connection) -> Iterator[str]:
    high_water.count(db)  # This raises an error if the table `commit_count` is damaged.
    for table, condition, fault in _FAULTY_ROWS:
        [(count,)] = db.execute(f"SELECT count(*) FROM {table} WHERE {condition}")
        if count:
            yield f"{_rows(count, table)} with {fault}"
    for table, kind, columns, columns_of in _RECORDS:
        rows = db.execute(f"SELECT body, {columns} FROM {table}")
        if count := sum(_disagrees(row, kind, columns_of) for row in rows):
            yield f"{_rows(count, table)} with a record that is damaged or contradicts the columns"
