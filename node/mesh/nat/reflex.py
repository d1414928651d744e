"""Learns from neighbours at which address they see this node, which Net calls a reflex address."""

from collections.abc import Callable

from attrs import frozen

from tallynode.config.model import HostPort
from tallynode.node.mesh.announcer import Announcer
from tallynode.node.mesh.udp import Address
from tallynode.wire.transport.rendezvous import CONE_TAG, SYMMETRIC_TAG
from tallynode.wire.transport.routing import is_loopback


@frozen
class _Report:
    address: Address
    translated: bool  # The address is not one of this host's own, so a NAT is in between.
    priority: tuple[bool, bool]


class ReflexAddresses:
    """Keeps each neighbour's latest report, and announces an address and a kind of NAT."""

    def __init__(self, announcer: Announcer, is_own_host: Callable[[str], bool]) -> None:
        self._announcer = announcer
        self._is_own_host = is_own_host
        self._reports: dict[int, _Report] = {}
        self._observer = 0  # The neighbour whose report we announce.

    def seen_by(self, neighbour: int) -> Address | None:
        report = self._reports.get(neighbour)
        return report.address if report else None

    def report(self, neighbour: int, address: Address, *, configured: bool) -> None:
        host, is_news = address[0], address != self.seen_by(neighbour)
        translated = not self._is_own_host(host) if is_news else self._reports[neighbour].translated
        # Prefer an address that is not loopback, and then the report of a configured peer.
        report = _Report(address, translated, (not is_loopback(host), configured))
        self._reports[neighbour] = report
        announced = self._reports.get(self._observer)
        if announced is None or announced is report or report.priority > announced.priority:
            self._observer = neighbour
        elif not is_news:
            return
        announced = self._reports[self._observer]
        self._announcer.set_observed_address(HostPort(*announced.address), self._nat_tag(announced))

    def forget(self, neighbour: int) -> None:
        self._reports.pop(neighbour, None)

    def _nat_tag(self, announced: _Report) -> str | None:
        """Return the tag by which a Net node decides whether to dial, punch or use a relay.

        A symmetric NAT gives each destination another port. With one neighbour we cannot tell, and
        assume a cone NAT. Without a NAT we announce no tag, because a firewall may need a punch.
        """
        if not announced.translated:
            return None
        host = announced.address[0]
        ports = {each.address[1] for each in self._reports.values() if each.address[0] == host}
        return CONE_TAG if len(ports) == 1 else SYMMETRIC_TAG
