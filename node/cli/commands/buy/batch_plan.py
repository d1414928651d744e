"""Gives each task of a batch its task id and price, and checks every task before any is bought.

The plan is kept in a temporary file, so a long batch needs little more memory than a short one, and
a change to the batch file after the checks cannot change what is bought.
"""

import hashlib
import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import IO, Any

import msgspec
from blake3 import blake3
from msgspec import Struct

from tallynode.client import transfers
from tallynode.client.connection import AdminClient
from tallynode.client.failure import Failure
from tallynode.node.cli.commands.buy import batch_file, batch_table
from tallynode.node.cli.commands.buy.batch_file import MAX_FAULTS_SHOWN, MAX_TASKS, Row, bad_batch
from tallynode.node.cli.commands.buy.batch_input import InputBuilder, InputOptions
from tallynode.node.cli.commands.buy.batch_offers import Offers, Terms
from tallynode.node.cli.support.terminal import ProgressLine
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.a2a.reasons import invalid_brief
from tallynode.wire.admin.orders import ANY_PEER, SHOW, OrderDetail, OrderKey
from tallynode.wire.admin.status import PeerStatus
from tallynode.wire.artifacts import MAX_PROMPT_BYTES

Asset = tuple[str, str]  # A network and an asset.

# An order in one of these phases exists, but has still to be paid.
_UNPAID_PHASES = ("waiting", "prepared", "awaiting_approval")


# These are Structs, and not attrs classes, because importing attrs would slow the command's start.
class BatchSource(Struct, frozen=True, kw_only=True):
    """The file of a batch, and the options that say which tasks it stands for."""

    file: str
    file_format: str
    encoding: str | None
    peer: str | None
    service: str | None
    inputs: InputOptions
    batch_id: str
    retry_failed: bool


class PlannedTask(Struct, kw_only=True):
    """A row that has passed the checks. A row with no input has no task id, and is not bought."""

    row: Row
    peer: str
    node_id: str  # The provider's node id, or `any`.
    service: str
    task_id: str | None = None
    prompt: str = ""
    files: tuple[tuple[str, str], ...] = ()  # The path and the name of each attachment.
    is_resumed: bool = False  # An earlier run has bought the task, or has begun to.
    price: int | None = None  # The most that this run will pay for the task, unless it is paid.
    max_in_flight: int | None = None  # The provider's limit for this service, if it is known.
    obstacle: tuple[str, str] | None = None  # The code and the cause, if the provider is away.


class Plan:
    """The tasks of a batch, which can be read any number of times, and their totals."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self.rows = 0
        self.resumed = 0
        self.skipped = 0
        self.total: Counter[Asset] = Counter()
        self.columns: dict[str, None] = {}  # The keys are the input's columns, in their order.
        self.is_from_excel = False

    def add(self, task: PlannedTask) -> None:
        self.columns |= dict.fromkeys(task.row.cells)
        if len(self.columns) > batch_table.MAX_COLUMNS:
            raise ValueError(f"brings the file to more than {batch_table.MAX_COLUMNS} keys")
        self._spool.write(msgspec.json.encode(task) + b"\n")
        self.rows += 1
        self.resumed += task.is_resumed
        self.skipped += task.task_id is None

    def __iter__(self) -> Iterator[PlannedTask]:
        self._spool.seek(0)
        return map(msgspec.json.Decoder(PlannedTask).decode, self._spool)


def _canonical(prompt: str) -> str:
    """Undo the invisible changes that editors and clipboards make to text."""
    return unicodedata.normalize("NFC", prompt).replace("\u00a0", " ")


def derived_id(
    batch_id: str, service: str, prompt: str, repeat: int, digests: Sequence[str] = ()
) -> str:
    """Derive a task id from a line's contents, so that a second run finds the first run's orders.

    Never change this formula: a batch that was begun with the old ids would be paid for again.
    `repeat` counts the identical lines before this one, and `digests` are the hashes of the
    attachments. The peer is left out, because a task id only has to be unique for one provider.
    """
    parts = [batch_id, service, _canonical(prompt), repeat, *digests]
    content = json.dumps(parts, separators=(",", ":"))
    return "batch-" + hashlib.sha256(content.encode()).hexdigest()[:32]


@lru_cache(maxsize=64)  # A file that is given with --attach goes with every row.
def _digest_and_size(path: str) -> tuple[str, int]:
    hasher = blake3()
    try:
        with transfers.open_attachment(path) as file:
            while data := file.read(transfers.PIECE_BYTES):
                hasher.update(data)
            return hasher.hexdigest(), file.tell()
    except Failure as failure:
        raise ValueError(failure.detail) from None


def _has_failed(order: OrderDetail) -> bool:
    """Return whether an order is over without a result. An unresolved order is not over."""
    return order.state in ("failed", "cancelled", "refunded", "closed") or order.download == "gone"


def _text_member(cells: dict[str, Any], key: str) -> str | None:
    if not isinstance(value := cells.get(key), str | None):
        raise ValueError(f"{key} must be a string in quotes")
    return value


class _Planner:
    """Checks rows against the journal and the providers."""

    def __init__(
        self, daemon: AdminClient, source: BatchSource, offers: Offers, plan: Plan
    ) -> None:
        self._daemon, self._source, self._offers, self._plan = daemon, source, offers, plan
        self._is_json = source.file_format == "jsonl"
        self._builders: dict[tuple[str, str], InputBuilder] = {}
        # These two are all that grows with the batch, by about 100 bytes for each row.
        self._repeats: Counter[bytes] = Counter()
        self._first_use: dict[bytes, int] = {}

    def rows(self, lines: batch_file.Lines) -> Iterator[Row]:
        peer, service = self._source.peer, self._source.service
        if self._is_json:
            return batch_file.json_rows(lines)
        assert peer is not None and service is not None  # The command requires both.
        if self._source.file_format == "text":
            return batch_file.text_rows(lines)
        try:
            return batch_table.table_rows(lines, self._builder(peer, service).wanted_columns())
        except ValueError as error:
            raise bad_batch(self._source.file, str(error)) from None

    def add(self, row: Row) -> None:
        """Plan one row, or raise ValueError with what is wrong with the row."""
        if row.fault is not None:
            raise ValueError(row.fault)
        named = row.cells if self._is_json else {}
        peer = _text_member(named, "peer") or self._source.peer
        service = _text_member(named, "service") or self._source.service
        if not peer or not service:
            raise ValueError(
                f"names no {'service' if peer else 'peer'}, and neither does the command"
            )
        task = PlannedTask(row=row, peer=peer, node_id=self._offers.node_id(peer), service=service)
        terms = self._offers.terms(peer, service)
        try:
            built = self._builder(peer, service).build(row.cells)
        except ValueError as error:
            # Without the provider's schema, the row of a typed service cannot be understood.
            cause = terms.fault or (terms.obstacle and f"{peer} is away: {terms.obstacle.detail}")
            raise ValueError(cause or str(error)) from None
        if built is not None:
            if row.doubt is not None:
                raise ValueError(row.doubt)
            task.prompt, task.files = built.prompt, built.files
            self._check(task, _text_member(named, "task_id"), terms)
        self._plan.add(task)

    def _builder(self, peer: str, service: str) -> InputBuilder:
        if (peer, service) not in self._builders:
            offer = self._offers.terms(peer, service).offer
            schema = offer.input_schema if offer else None
            self._builders[peer, service] = InputBuilder(self._source.inputs, schema, self._is_json)
        return self._builders[peer, service]

    def _check(self, task: PlannedTask, named_id: str | None, terms: Terms) -> None:
        files = [_digest_and_size(path) for path, _ in task.files]
        first_id = self._first_id(task, named_id, [digest for digest, _ in files])
        task.task_id, order = self._latest_attempt(task, first_id)
        if cause := invalid_brief(Brief(task.task_id, "", service=task.service)):
            raise ValueError(cause)
        offer, rate, size = terms.offer, terms.rate, len(task.prompt.encode())
        if offer and task.node_id != ANY_PEER:
            task.max_in_flight = offer.max_in_flight
        # An existing order needs no more checks. Its result is shown even if the provider has gone,
        # or has stopped selling the service.
        if order and order.phase != "refused":
            task.is_resumed = True
            if order.phase not in _UNPAID_PHASES:
                return
        elif terms.fault:
            raise ValueError(terms.fault)
        elif size > (limit := (offer and offer.max_long_prompt_bytes) or MAX_PROMPT_BYTES):
            raise ValueError(f"the prompt has {size:,} bytes; the service takes {limit:,}")
        elif terms.obstacle:
            task.obstacle = terms.obstacle.code, terms.obstacle.detail
        task.price = rate.amount_for(size + sum(each for _, each in files)) if rate else 0
        if rate and rate.network and rate.asset:
            self._plan.total[rate.network, rate.asset] += task.price

    def _first_id(self, task: PlannedTask, named_id: str | None, digests: list[str]) -> str:
        def key(task_id: str) -> bytes:
            return blake3(f"{task.node_id} {task_id}".encode()).digest(16)

        if named_id is None:
            work = self._source.batch_id, task.service, task.prompt
            self._repeats[same := key(derived_id(*work, 0, digests))] += 1
            return derived_id(*work, self._repeats[same] - 1, digests)
        if (first := self._first_use.setdefault(key(named_id), task.row.number)) != task.row.number:
            raise ValueError(f"has the same task_id as line {first}")
        return named_id

    def _latest_attempt(self, task: PlannedTask, first_id: str) -> tuple[str, OrderDetail | None]:
        """Return the id of the attempt that this run continues or begins, and its order if any."""
        task_id, order = first_id, self._order(task.node_id, first_id)
        for number in itertools.count(1):
            if order is None:
                break
            # The journal holds a long prompt as a hash, which the daemon compares by itself.
            if _canonical(order.prompt) == _canonical(task.prompt):
                task.prompt = order.prompt
            if order.service != task.service or order.prompt not in ("", task.prompt):
                raise ValueError(f"task id {task_id!r} already names other work with this provider")
            if not _has_failed(order):
                break
            retry = self._order(task.node_id, retry_id := f"{first_id}.retry{number}")
            if retry is None and not self._source.retry_failed:
                break
            task_id, order = retry_id, retry
        return task_id, order

    def _order(self, node_id: str, task_id: str) -> OrderDetail | None:
        try:
            return self._daemon.call(SHOW, OrderKey(node_id, task_id))
        except Failure as failure:
            if failure.code == "bad_request":
                raise ValueError(failure.detail) from None
            if failure.code != "no_such_order":
                raise
            return None


def make_plan(
    daemon: AdminClient, source: BatchSource, peers: list[PeerStatus], spool: IO[bytes]
) -> Plan:
    """Check the whole file, and write its tasks to `spool`. Raises Failure if any row is faulty."""
    progress, plan = ProgressLine(), Plan(spool)
    planner = _Planner(daemon, source, Offers(daemon, peers, progress), plan)
    lines = batch_file.Lines(source.file, source.encoding)
    first_lines: dict[str, int] = {}  # The key is a fault.
    counts: Counter[str | None] = Counter()  # None stands for the faults that are not shown.
    try:
        for done, row in enumerate(planner.rows(lines)):
            if done == MAX_TASKS:
                raise bad_batch(source.file, f"has more than {MAX_TASKS:,} tasks; split it")
            progress.show(f"Checking the batch: {done - done % 100:,} rows")
            try:
                planner.add(row)
            except ValueError as error:
                if len(first_lines) < MAX_FAULTS_SHOWN:
                    first_lines.setdefault(str(error), row.number)
                counts[str(error) if str(error) in first_lines else None] += 1
    finally:
        progress.clear()
    faults = [
        f"line {number}{f' and {counts[cause] - 1} more' if counts[cause] > 1 else ''}: {cause}"
        for cause, number in first_lines.items()
    ]
    if faults or plan.rows == plan.skipped:
        raise bad_batch(source.file, *faults or ["holds no task"], more=counts[None])
    plan.is_from_excel = lines.is_from_excel
    return plan
