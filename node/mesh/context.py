"""What all parts of one mesh share."""

from collections import Counter
from collections.abc import Callable

from attrs import Factory, define, field

from tallynode.node.mesh.announcer import Announcer
from tallynode.node.mesh.directory import Directory
from tallynode.node.mesh.peer_store import PeerStore
from tallynode.node.mesh.udp import Address, Transport
from tallynode.wire.identity import Identity
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.routes import Routes

MAX_QUEUED_BYTES = 128 << 20  # Of all sessions: what waits to be sent, and what is in reassembly.


@define(eq=False)
class MeshContext:
    identity: Identity
    psk: bytes = field(repr=False)
    transport: Transport
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    counters: Counter[str]
    seals: bool = True
    announcer: Announcer = Factory(
        lambda it: Announcer(it.identity, it.now_ns, seals=it.seals), True
    )
    peer_store: PeerStore = Factory(lambda it: PeerStore(it.counters), True)
    directory: Directory = Factory(Directory)
    routes: Routes = Factory(Routes)
    # The peers that we reach without a relay: where each is, and who is at each address.
    neighbours: dict[int, Address] = Factory(dict)
    neighbour_at: dict[Address, int] = Factory(dict)
    queued: Budget = Factory(lambda: Budget(MAX_QUEUED_BYTES))

    def random_u64(self) -> int:
        return int.from_bytes(self.random(8), "little")

    def jittered(self, seconds: float) -> float:
        """Within a quarter of that."""
        return seconds * (0.75 + self.random(1)[0] / 512)

    def next_hop(self, node_id: int, now: float) -> Address | None:
        route = self.routes.get(node_id, now)
        return self.neighbours.get(route.via) if route else None
