"""Every metric. What the config names starts at 0, so that its first increase is seen."""

from collections import Counter

from tallynode.node.daemon import Node
from tallynode.node.observe.exposition import Page
from tallynode.node.observe.gauges import Readings, take_readings
from tallynode.node.observe.outcomes import ORDER_OUTCOMES, TASK_OUTCOMES

_ASSET = "network asset"


def scrape(node: Node) -> bytes:
    page, read = Page(), take_readings(node)
    _selling(page, node, read)
    _buying(page, node, read)
    _health(page, node, read)
    _mesh(page, node)
    _artifacts(page, node, read)
    return page.encode()


def _prefixed(counters: Counter[str], prefix: str) -> dict[str, int]:
    return {k.removeprefix(prefix): n for k, n in sorted(counters.items()) if k.startswith(prefix)}


def _selling(page: Page, node: Node, read: Readings) -> None:
    tally, services = node.observer.tally, node.config.services
    tasks = {(it.id, outcome): 0 for it in services for outcome in TASK_OUTCOMES} | tally.tasks
    slots = {it.id: it.max_in_flight for it in services}
    priced = {(price.network, price.asset): 0 for it in services for price in it.prices}
    refusals = _prefixed(node.world.counters, "refused_")
    page.many("counter", "tasks_total", "Tasks sold that ended.", "service outcome", tasks)
    page.one("gauge", "tasks_running", "Tasks that run now.", node.provider.running_tasks)
    page.many("gauge", "slots_used", "Tasks reserved or running.", "service", read.in_flight)
    page.many("gauge", "slots", "The service's max_in_flight.", "service", slots)
    page.many("counter", "refusals_total", "Requests turned down.", "reason", refusals)
    page.many("counter", "earned_total", "Atomic units paid to us.", _ASSET, priced | tally.earned)
    page.many(
        "counter", "refunded_total", "Atomic units paid back.", _ASSET, priced | tally.refunded
    )


def _buying(page: Page, node: Node, read: Readings) -> None:
    tally = node.observer.tally
    ended = dict.fromkeys(ORDER_OUTCOMES, 0) | tally.orders
    limits = {(it.network, it.asset): it.max_per_day for it in node.config.spend}
    today = {(it.network, it.asset): spent for it, spent in read.spent_today.items()}
    zero = dict.fromkeys(limits, 0)
    page.many("counter", "orders_total", "Tasks bought that ended.", "outcome", ended)
    page.one("gauge", "orders_awaiting_approval", "Purchases held.", read.awaiting_approval)
    page.many("counter", "spent_total", "Atomic units sent to pay.", _ASSET, zero | tally.spent)
    page.many(
        "counter", "returned_total", "Atomic units that came back.", _ASSET, zero | tally.returned
    )
    page.many("gauge", "spent_today", "What counts against today's limit.", _ASSET, today)
    page.many("gauge", "spend_limit", "The asset's max_per_day.", _ASSET, limits)


def _artifacts(page: Page, node: Node, read: Readings) -> None:
    counters, limit = node.world.counters, node.config.artifacts.max_bytes
    moved = {way: counters[f"artifact_bytes_{way}"] for way in ("received", "sent")}
    page.one("gauge", "artifact_bytes", "Room claimed in the store.", read.artifact_bytes)
    page.one("gauge", "artifact_bytes_limit", "artifacts.max_bytes.", limit)
    page.many("counter", "artifact_bytes_total", "Moved for buyers.", "direction", moved)


def _health(page: Page, node: Node, read: Readings) -> None:
    queues = {"tasks": read.sold, "orders": read.bought}
    counts = {name: it.count for name, it in queues.items()}
    ages = {name: it.oldest_secs or 0 for name, it in queues.items()}
    healthy = int(read.journal_error is None)
    page.many("gauge", "unresolved", "Entries that need the operator.", "queue", counts)
    page.many("gauge", "unresolved_oldest_seconds", "The oldest entry's age.", "queue", ages)
    page.one("gauge", "journal_up", "1 unless the journal fails to read or write.", healthy)
    settles = int(node.provider.facilitator_error is None)
    page.one("gauge", "facilitator_up", "1 unless it keeps the node from quoting.", settles)
    page.one("gauge", "payouts_overdue", "Market payouts not sent in time.", read.payouts_overdue)
    page.histogram("journal_commit_seconds", "Time to sync a commit.", node.observer.tally.commits)
    page.one("gauge", "stopping", "1 while the node drains.", int(node.provider.stopping))


def _mesh(page: Page, node: Node) -> None:
    peers, counters = node.mesh.peers(), node.world.counters
    # Only configured peers are named: any node that has the mesh key can dial in.
    up = {it.name: int(it.connected) for it in peers if it.name is not None}
    errors = {name: counters[f"{name}_errors"] for name in ("handler", "socket")}
    errors["facilitator"] = counters["facilitator_faults"]
    errors["resolve"] = counters["resolve_failures"]
    page.many("gauge", "peer_up", "1 while a configured peer is linked.", "peer", up)
    page.one("gauge", "peers_connected", "Linked peers.", sum(it.connected for it in peers))
    page.one("counter", "sessions_total", "Handshakes completed.", counters["sessions"])
    announced = len(node.mesh.providers(None))
    page.one("gauge", "nodes_announced", "Other nodes that are announced on the mesh.", announced)
    page.one("counter", "relayed_bytes_total", "Carried for others.", counters["relayed_bytes"])
    drops = _prefixed(counters, "dropped_")
    page.many("counter", "dropped_total", "Datagrams and messages dropped.", "cause", drops)
    page.many("counter", "errors_total", "Faults that the node survived.", "kind", errors)
