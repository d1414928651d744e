"""Gives each task of a batch its task id, and checks every task before any is bought."""

import hashlib
import json
import unicodedata
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.commands.buy.batch_file import BatchLine, bad_batch
from tallynode.node.cli.support.terminal import ProgressLine
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.a2a.reasons import invalid_brief
from tallynode.wire.admin.offers import DESCRIBE, FIND, DescribeRequest, FindRequest, OfferView
from tallynode.wire.admin.orders import ANY_PEER, SHOW, OrderDetail, OrderKey
from tallynode.wire.admin.status import STATUS

MAX_NAMES_SHOWN = 10


# This is a Struct, and not an attrs class, because importing attrs would slow the command's start.
class PlannedTask(Struct, frozen=True):
    """A line of a batch that has passed the checks, with its provider and its task id."""

    line: BatchLine
    node_id: str  # The provider's node id, or `any`.
    task_id: str
    is_resumed: bool  # True if an earlier run has bought the task, or has begun to.
    max_in_flight: int | None = None  # The provider's limit for this service, if it is known.
    obstacle: Failure | None = None  # Why the provider cannot be reached at present.


def _canonical(prompt: str) -> str:
    """Undo the invisible changes that editors and clipboards make to text."""
    return unicodedata.normalize("NFC", prompt).replace("\u00a0", " ")


def derived_id(batch_id: str, service: str, prompt: str, repeat: int) -> str:
    """Derive a task id from a line's contents, so that a second run finds the first run's orders.

    Never change this formula: a batch that was begun with the old ids would be paid for again.
    `repeat` counts the identical lines before this one. The peer is left out, because a task id
    only has to be unique for one provider.
    """
    content = json.dumps([batch_id, service, _canonical(prompt), repeat], separators=(",", ":"))
    return "batch-" + hashlib.sha256(content.encode()).hexdigest()[:32]


class _Planner:
    """Checks lines against the journal and the providers, and asks each provider only once."""

    def __init__(self, daemon: AdminClient, batch_id: str, progress: ProgressLine) -> None:
        self._daemon = daemon
        self._batch_id = batch_id
        self._progress = progress
        peers = daemon.call(STATUS).peers
        self._node_ids = {peer.name: peer.node_id for peer in peers if peer.name}
        self._has_provider: dict[str, bool] = {}
        self._catalogs: dict[str, dict[str, OfferView] | Failure] = {}
        self._repeats: Counter[tuple[str, str, str]] = Counter()
        self._first_use: dict[tuple[str, str], int] = {}

    def task(self, line: BatchLine) -> PlannedTask:
        """Plan one line, or raise ValueError with what is wrong with the line."""
        node_id = self._node_id(line.peer)
        if (task_id := line.task_id) is None:
            work = node_id, line.service, _canonical(line.prompt)
            task_id = derived_id(self._batch_id, line.service, line.prompt, self._repeats[work])
            self._repeats[work] += 1
        if (first := self._first_use.setdefault((node_id, task_id), line.number)) != line.number:
            raise ValueError(f"has the same task_id as line {first}")
        if cause := invalid_brief(Brief(task_id, line.prompt, service=line.service)):
            raise ValueError(cause)
        order = self._order(node_id, task_id)
        if order and _canonical(order.prompt) == _canonical(line.prompt):
            line = replace(line, prompt=order.prompt)
        if order and (order.service, order.prompt) != (line.service, line.prompt):
            raise ValueError(f"task id {task_id!r} already names other work with this provider")
        # An existing order needs no more checks. Its result is shown even if the provider has gone,
        # or has stopped selling the service.
        if order and order.phase != "refused":
            return PlannedTask(line, node_id, task_id, is_resumed=True)
        task = PlannedTask(line, node_id, task_id, is_resumed=False)
        return self._check_any_provider(task) if node_id == ANY_PEER else self._check_offer(task)

    def _node_id(self, peer: str) -> str:
        if peer == ANY_PEER:
            return ANY_PEER
        if peer in self._node_ids:
            return self._node_ids[peer]
        if peer.isascii() and peer.isdigit() and len(peer) <= 20 and int(peer) < 2**64:
            return str(int(peer))
        names = ", ".join(list(self._node_ids)[:MAX_NAMES_SHOWN]) or "none"
        raise ValueError(f"{peer!r} is neither a node id nor a peer's name (peers: {names})")

    def _order(self, node_id: str, task_id: str) -> OrderDetail | None:
        try:
            return self._daemon.call(SHOW, OrderKey(node_id, task_id))
        except Failure as failure:
            if failure.code != "no_such_order":
                raise
            return None

    def _catalog(self, task: PlannedTask) -> dict[str, OfferView] | Failure:
        if task.node_id not in self._catalogs:
            self._progress.show(f"Asking {task.line.peer} what it sells")
            try:
                offers = self._daemon.call(DESCRIBE, DescribeRequest(task.node_id)).items
                self._catalogs[task.node_id] = {offer.service_id: offer for offer in offers}
            except Failure as failure:
                if failure.exit_status is Exit.NO_DAEMON:
                    raise
                self._catalogs[task.node_id] = failure
        return self._catalogs[task.node_id]

    def _check_any_provider(self, task: PlannedTask) -> PlannedTask:
        if (service := task.line.service) not in self._has_provider:
            self._progress.show("Searching the mesh")
            providers = self._daemon.call(FIND, FindRequest(service)).items
            self._has_provider[service] = any(provider.dialable for provider in providers)
        if not self._has_provider[service]:
            raise ValueError(f"no node that can be dialled offers {service!r}")
        return task

    def _check_offer(self, task: PlannedTask) -> PlannedTask:
        line, catalog = task.line, self._catalog(task)
        if isinstance(catalog, Failure):
            if catalog.code == "unknown_peer":
                raise ValueError(catalog.detail)
            return task if catalog.code == "no_catalog" else replace(task, obstacle=catalog)
        if (offer := catalog.get(line.service)) is None:
            sold = ", ".join(map(repr, list(catalog)[:MAX_NAMES_SHOWN])) or "nothing"
            raise ValueError(f"{line.peer} does not sell {line.service!r}; it sells {sold}")
        if (size := len(line.prompt.encode())) > (limit := offer.max_prompt_bytes):
            raise ValueError(f"the prompt has {size:,} bytes; the service takes {limit:,}")
        if cause := invalid_brief(
            Brief(task.task_id, line.prompt, (), (), line.service, offer.revision)
        ):
            raise ValueError(cause)
        return replace(task, max_in_flight=offer.max_in_flight)


def plan(
    daemon: AdminClient, file: str, lines: list[BatchLine], batch_id: str
) -> list[PlannedTask]:
    progress = ProgressLine()
    planner = _Planner(daemon, batch_id, progress)
    tasks: list[PlannedTask] = []
    faults: dict[str, list[int]] = {}
    try:
        for done, line in enumerate(lines):
            progress.show(f"Checking the batch: {100 * done // len(lines)}%")
            try:
                tasks.append(planner.task(line))
            except ValueError as error:
                faults.setdefault(str(error), []).append(line.number)
    finally:
        progress.clear()
    if faults:
        raise bad_batch(
            file, *(f"{_name_lines(numbers)}: {cause}" for cause, numbers in faults.items())
        )
    return tasks


def _name_lines(numbers: list[int]) -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1} more" if numbers[1:] else "")
