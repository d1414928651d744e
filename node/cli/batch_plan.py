"""Naming the tasks of a batch, and finding what is wrong with any before one is bought."""

import hashlib
import json
import unicodedata
from collections import Counter
from typing import NamedTuple

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.batch_file import Line, refusal
from tallynode.node.cli.format import Record
from tallynode.node.cli.purchase import ANY
from tallynode.node.cli.terminal import ProgressLine
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.a2a.reasons import invalid_brief

MAX_NAMES_SHOWN = 10


class Task(NamedTuple):
    line: Line
    node_id: str
    task_id: str
    is_resumed: bool  # An earlier run has bought it, or begun to.
    max_in_flight: int | None = None  # The provider's, for this service.
    obstacle: Failure | None = None  # Why the provider cannot be asked now.


def _canonical(prompt: str) -> str:
    """The same for the spellings between which editors and clipboards change text unseen."""
    return unicodedata.normalize("NFC", prompt).replace("\u00a0", " ")


def derived_id(batch_id: str, service: str, prompt: str, repeat: int) -> str:
    """Never change this: a batch that was begun under the old ids would be paid for again.

    The peer is no part of it, because each provider has task ids of its own.
    """
    content = json.dumps([batch_id, service, _canonical(prompt), repeat], separators=(",", ":"))
    return "batch-" + hashlib.sha256(content.encode()).hexdigest()[:32]


class _Planner:
    def __init__(self, daemon: AdminClient, batch_id: str, progress: ProgressLine) -> None:
        self._daemon = daemon
        self._batch_id = batch_id
        self._progress = progress
        self._peers = daemon.get("/v1/status")["peers"]
        self._node_ids = {it["name"]: it["node_id"] for it in self._peers if it["name"]}
        self._found: dict[str, bool] = {}
        self._catalogs: dict[str, dict[str, Record] | Failure] = {}
        self._repeats: Counter[tuple[str, str, str]] = Counter()
        self._first_use: dict[tuple[str, str], int] = {}

    def task(self, line: Line) -> Task:
        """Raises ValueError."""
        node_id = self._node_id(line.peer)
        if (task_id := line.task_id) is None:
            work = node_id, line.service, _canonical(line.prompt)
            task_id = derived_id(self._batch_id, line.service, line.prompt, self._repeats[work])
            self._repeats[work] += 1
        if (first := self._first_use.setdefault((node_id, task_id), line.number)) != line.number:
            raise ValueError(f"has the same task_id as line {first}")
        if why := invalid_brief(Brief(task_id, line.prompt, service=line.service)):
            raise ValueError(why)
        order = self._order(node_id, task_id)
        if order and _canonical(order["prompt"]) == _canonical(line.prompt):
            line = line._replace(prompt=order["prompt"])
        if order and (order["service"], order["prompt"]) != (line.service, line.prompt):
            raise ValueError(f"task id {task_id!r} already names other work with this provider")
        # What was bought is shown even when its provider has gone, or no longer sells it.
        if order and order["phase"] != "refused":
            return Task(line, node_id, task_id, is_resumed=True)
        task = Task(line, node_id, task_id, is_resumed=False)
        return self._on_the_mesh(task) if node_id == ANY else self._offered(task)

    def _node_id(self, peer: str) -> str:
        if peer == ANY:
            return ANY
        if peer in self._node_ids:
            return str(self._node_ids[peer])
        if peer.isascii() and peer.isdigit() and len(peer) <= 20 and int(peer) < 2**64:
            return str(int(peer))
        names = ", ".join(list(self._node_ids)[:MAX_NAMES_SHOWN]) or "none"
        raise ValueError(f"{peer!r} is no node id and no peer's name (peers: {names})")

    def _order(self, node_id: str, task_id: str) -> Record | None:
        try:
            return dict(self._daemon.get("/v1/orders/show", peer=node_id, task_id=task_id))
        except Failure as failure:
            if failure.code != "no_such_order":
                raise
            return None

    def _catalog(self, task: Task) -> dict[str, Record] | Failure:
        if task.node_id not in self._catalogs:
            self._progress.show(f"Asking {task.line.peer} what it sells")
            try:
                offers = self._daemon.get("/v1/describe", peer=task.node_id)["items"]
                self._catalogs[task.node_id] = {it["service_id"]: it for it in offers}
            except Failure as failure:
                if failure.exit_status is Exit.NO_DAEMON:
                    raise
                self._catalogs[task.node_id] = failure
        return self._catalogs[task.node_id]

    def _on_the_mesh(self, task: Task) -> Task:
        if (service := task.line.service) not in self._found:
            self._progress.show("Searching the mesh")
            found = self._daemon.get("/v1/find", service=service)["items"]
            self._found[service] = any(it["dialable"] for it in found)
        if not self._found[service]:
            raise ValueError(f"no node that can be dialled offers {service!r}")
        return task

    def _offered(self, task: Task) -> Task:
        line, catalog = task.line, self._catalog(task)
        if isinstance(catalog, Failure):
            if catalog.code == "unknown_peer":
                raise ValueError(catalog.detail)
            return task if catalog.code == "no_catalog" else task._replace(obstacle=catalog)
        if (offer := catalog.get(line.service)) is None:
            sold = ", ".join(map(repr, list(catalog)[:MAX_NAMES_SHOWN])) or "nothing"
            raise ValueError(f"{line.peer} does not sell {line.service!r}; it sells {sold}")
        if (size := len(line.prompt.encode())) > (limit := offer["max_prompt_bytes"]):
            raise ValueError(f"the prompt has {size:,} bytes; the service takes {limit:,}")
        if why := invalid_brief(
            Brief(task.task_id, line.prompt, (), (), line.service, offer["revision"])
        ):
            raise ValueError(why)
        return task._replace(max_in_flight=offer["max_in_flight"])


def plan(daemon: AdminClient, file: str, lines: list[Line], batch_id: str) -> list[Task]:
    progress = ProgressLine()
    planner = _Planner(daemon, batch_id, progress)
    tasks: list[Task] = []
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
        raise refusal(file, *(f"{_lines(numbers)}: {why}" for why, numbers in faults.items()))
    return tasks


def _lines(numbers: list[int]) -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1} more" if numbers[1:] else "")
