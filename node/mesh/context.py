"""The state that all parts of one mesh share."""

from collections import Counter
from collections.abc import Callable

from attrs import Factory, define, field

from tallynode.node.mesh.announcer import Announcer
from tallynode.node.mesh.directory import Directory
from tallynode.node.mesh.link.incompatible import IncompatiblePeers
from tallynode.node.mesh.nat.reflex import ReflexAddresses
from tallynode.node.mesh.organisation import Organisation
from tallynode.node.mesh.peer_store import PeerStore
from tallynode.node.mesh.udp import Address, Transport
from tallynode.wire.identity import Identity
from tallynode.wire.members.keyring import Keyring
from tallynode.wire.members.state import LastAddress
from tallynode.wire.transport.budget import Budget
from tallynode.wire.transport.routes import Routes

# This limit covers all sessions together: data waiting to be sent, and partly received messages.
MAX_QUEUED_BYTES = 128 << 20


@define(eq=False)
class MeshContext:
    """This node's keys, its access to the outside world, and what it knows about other nodes."""

    identity: Identity
    keyring: Keyring
    transport: Transport
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    counters: Counter[str]
    announcer: Announcer
    peer_store: PeerStore
    organisation: Organisation
    directory: Directory = Factory(Directory)
    routes: Routes = Factory(Routes)
    # A neighbour is a peer that we reach without a relay. These map node ids to addresses and back.
    neighbours: dict[int, Address] = Factory(dict)
    neighbour_at: dict[Address, int] = Factory(dict)
    # Where members were last announced. These outlast the announcements, and our restarts.
    last_addresses: dict[int, LastAddress] = Factory(dict)
    queued: Budget = Factory(lambda: Budget(MAX_QUEUED_BYTES))
    incompatible: IncompatiblePeers = Factory(IncompatiblePeers)
    reflex: ReflexAddresses = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.reflex = ReflexAddresses(self.announcer, self.transport.is_own_host)

    @property
    def psk(self) -> bytes:
        """The current mesh key."""
        return self.keyring.key

    def jittered(self, seconds: float) -> float:
        """Return a random duration within 25% of `seconds`."""
        return seconds * (0.75 + self.random(1)[0] / 512)
