"""Every Prometheus metric, and the route that serves the metrics.

A series for anything that the config names starts at 0, so that Prometheus sees its first increase.
"""

from collections import Counter
from collections.abc import Callable

from attrs import frozen

from tallynode.config.model import Config
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.observe.exposition import MetricsPage
from tallynode.node.observe.gauges import Gauges
from tallynode.node.observe.observer import ORDER_OUTCOMES, TASK_OUTCOMES, Totals
from tallynode.node.provider.provider import Provider
from tallynode.node.support import logs
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.admin.status import METRICS

_ASSET_LABELS = "network asset"
_MAX_ERROR_CHARACTERS = 300


@frozen(kw_only=True)
class Metrics:
    """Collects the metrics from the parts of a node."""

    _config: Callable[[], Config]
    _mesh: Mesh
    _provider: Provider
    _totals: Totals
    _read_gauges: Callable[[], Gauges]
    _counters: Counter[str]

    def scrape(self) -> bytes:
        """Return the current values in Prometheus's text format."""
        page, gauges = MetricsPage(), self._read_gauges()
        self._add_selling(page, gauges)
        self._add_service_states(page)
        self._add_buying(page, gauges)
        self._add_health(page, gauges)
        self._add_mesh(page)
        self._add_artifacts(page, gauges)
        return page.encode()

    def _counters_under(self, prefix: str) -> dict[str, int]:
        return {
            name.removeprefix(prefix): count
            for name, count in sorted(self._counters.items())
            if name.startswith(prefix)
        }

    def _add_selling(self, page: MetricsPage, gauges: Gauges) -> None:
        totals, services = self._totals, self._config().services
        tasks = {(service.id, outcome): 0 for service in services for outcome in TASK_OUTCOMES}
        tasks |= totals.tasks
        slots = {service.id: service.max_in_flight for service in services}
        zero = {(price.network, price.asset): 0 for service in services for price in service.prices}
        earned, refunded = zero | totals.earned, zero | totals.refunded
        refusals = self._counters_under("refused_")
        page.many("counter", "tasks_total", "Tasks sold that ended.", "service outcome", tasks)
        page.one("gauge", "tasks_running", "Tasks that run now.", self._provider.running_tasks)
        page.many("gauge", "slots_used", "Tasks reserved or running.", "service", gauges.in_flight)
        page.many("gauge", "slots", "The service's max_in_flight.", "service", slots)
        waiting = {service: self._provider.admission.queue.waiting(service) for service in slots}
        page.many("gauge", "slots_awaited", "Purchases that wait for a slot.", "service", waiting)
        page.many("counter", "refusals_total", "Requests that were refused.", "reason", refusals)
        page.many("counter", "earned_total", "Atomic units paid to us.", _ASSET_LABELS, earned)
        page.many("counter", "refunded_total", "Atomic units paid back.", _ASSET_LABELS, refunded)

    def _add_service_states(self, page: MetricsPage) -> None:
        """Report the revision of each service that requesters are offered."""
        described = self._provider.catalog.described
        states = {name: self._provider.health.state(terms) for name, terms in described.items()}
        current = {
            (name, kind): int(state.kind == kind)
            for name, state in states.items()
            for kind in ("loading", "ready", "failing")
        }
        errors = {
            (name, state.error[:_MAX_ERROR_CHARACTERS]): 1
            for name, state in states.items()
            if state.error
        }
        page.many("gauge", "service_state", "1 for the service's state.", "service state", current)
        page.many("gauge", "service_error", "Why a service is failing.", "service error", errors)

    def _add_buying(self, page: MetricsPage, gauges: Gauges) -> None:
        totals, waiting = self._totals, gauges.awaiting_approval
        ended = dict.fromkeys(ORDER_OUTCOMES, 0) | totals.orders
        limits = {(limit.network, limit.asset): limit.max_per_day for limit in self._config().spend}
        today = {(limit.network, limit.asset): spent for limit, spent in gauges.spent_today.items()}
        zero = dict.fromkeys(limits, 0)
        spent, returned = zero | totals.spent, zero | totals.returned
        page.many("counter", "orders_total", "Tasks bought that ended.", "outcome", ended)
        page.one("gauge", "orders_awaiting_approval", "Purchases that wait for approval.", waiting)
        page.many("counter", "spent_total", "Atomic units sent to pay.", _ASSET_LABELS, spent)
        page.many("counter", "returned_total", "Atomic units returned.", _ASSET_LABELS, returned)
        page.many("gauge", "spent_today", "Atomic units spent today.", _ASSET_LABELS, today)
        page.many("gauge", "spend_limit", "The asset's max_per_day.", _ASSET_LABELS, limits)
        labels = f"side {_ASSET_LABELS}"
        page.many("gauge", "prepaid_balance", "Atomic units on account.", labels, gauges.prepaid)

    def _add_health(self, page: MetricsPage, gauges: Gauges) -> None:
        queues = {
            "tasks": gauges.unresolved_tasks,
            "orders": gauges.unresolved_orders,
            "payouts": gauges.unresolved_payouts,
            "balances": gauges.unresolved_balances,
        }
        counts = {name: size.count for name, size in queues.items()}
        ages = {name: size.oldest_secs or 0 for name, size in queues.items()}
        journal_up = int(gauges.journal_error is None)
        can_settle = int(self._provider.facilitator_error is None)
        overdue = gauges.unresolved_payouts.count
        unlogged = logs.dropped_lines()
        page.many("gauge", "unresolved", "Entries that need the operator.", "queue", counts)
        page.many("gauge", "unresolved_oldest_seconds", "The oldest entry's age.", "queue", ages)
        page.one("gauge", "journal_up", "1 unless the journal fails to read or write.", journal_up)
        page.one("gauge", "facilitator_up", "1 unless the facilitator prevents quotes.", can_settle)
        page.one("gauge", "payouts_overdue", "Market payouts not sent in time.", overdue)
        page.histogram("journal_commit_seconds", "Time to sync a commit.", self._totals.commits)
        page.many("counter", "log_lines_dropped_total", "Lines not logged.", "cause", unlogged)
        page.one("gauge", "stopping", "1 while the node drains.", int(self._provider.stopping))

    def _add_mesh(self, page: MetricsPage) -> None:
        peers, counters = self._mesh.peers(), self._counters
        # Only configured peers get a series, because any node that has the mesh key can connect.
        peer_up = {peer.name: int(peer.connected) for peer in peers if peer.name is not None}
        connected = sum(peer.connected for peer in peers)
        announced = len(self._mesh.providers(None))
        relayed, drops = counters["relayed_bytes"], self._counters_under("dropped_")
        errors = {
            "handler": counters["handler_errors"],
            "socket": counters["socket_errors"],
            "facilitator": counters["facilitator_faults"],
            "resolve": counters["resolve_failures"],
        }
        page.many("gauge", "peer_up", "1 while a configured peer is linked.", "peer", peer_up)
        page.one("gauge", "peers_connected", "Linked peers.", connected)
        page.one("counter", "sessions_total", "Handshakes completed.", counters["sessions"])
        page.one("gauge", "nodes_announced", "Other nodes announced on the mesh.", announced)
        page.one("counter", "relayed_bytes_total", "Bytes relayed for other nodes.", relayed)
        page.many("counter", "dropped_total", "Datagrams and messages dropped.", "cause", drops)
        page.many("counter", "errors_total", "Faults that the node survived.", "kind", errors)

    def _add_artifacts(self, page: MetricsPage, gauges: Gauges) -> None:
        limit = self._config().artifacts.max_bytes
        moved = {way: self._counters[f"artifact_bytes_{way}"] for way in ("received", "sent")}
        page.one("gauge", "artifact_bytes", "Space reserved in the store.", gauges.artifact_bytes)
        page.one("gauge", "artifact_bytes_limit", "The setting artifacts.max_bytes.", limit)
        page.many("counter", "artifact_bytes_total", "Bytes moved for buyers.", "direction", moved)


def routes(metrics: Metrics) -> Routes:
    async def scrape(_: NoFields) -> bytes:
        return metrics.scrape()

    return [Route(METRICS, scrape, read_only_handler=scrape)]
