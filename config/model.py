"""A node's settings, once they are known to be valid."""

from pathlib import Path
from typing import Literal

from attrs import Factory, field, frozen

from tallynode.config.tokens import Assets
from tallynode.wire.identity import Identity
from tallynode.wire.trust import Trust

STOP_TIMEOUT_SECS = 30
RELAY_BYTES_PER_SEC = 8 << 20

# What lets a session that has proved nothing act on its node id's tasks.
Unproved = Literal["address_or_peer", "address", "refuse"]


@frozen
class HostPort:
    host: str  # A name or an IP address, without brackets.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@frozen
class Peer:
    """We dial it when it has an address, and then it has a Noise key too."""

    name: str
    node_id: int
    address: HostPort | None = None
    noise_public_key: bytes | None = None
    sealed: bool = False  # It is a tallynode: no other kind of link will do, even the first.


@frozen
class Price:
    network: str
    asset: str
    amount: int
    pay_to: str | None = None
    extra: tuple[tuple[str, str | int], ...] = ()  # Of its asset.


@frozen
class SpendLimit:
    network: str
    asset: str
    max_per_task: int
    max_per_day: int
    max_per_provider_per_day: int | None = None
    approve_above: int | None = None  # A dearer purchase waits for the operator.


@frozen
class FacilitatorSettings:
    url: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None


@frozen(kw_only=True)
class WalletSettings:
    """Either a key, or a signer command with the address that it signs for."""

    key: bytes | None = field(default=None, repr=False)
    key_file: Path | None = None
    signer: tuple[str, ...] | None = None
    address: str | None = None


@frozen
class Audience:
    """Whom a service takes tasks from."""

    allow: frozenset[int] | None = None  # Node ids. None is everyone.
    min_trust: Trust = Trust.CLAIMED


@frozen(kw_only=True)
class WorkerSettings:
    builtin: Literal["function", "a2a", "temporal"] | None = None  # Ours; `argv[1]` is for it.
    processes: int = 1
    reattach: bool = False
    health: bool = False
    secrets: tuple[tuple[str, str], ...] = ()  # Names, and the paths of their files.


@frozen(kw_only=True)
class Service:
    id: str
    revision: str
    price: Price | None  # None is free.
    other_prices: tuple[Price, ...] = ()  # A buyer may pay any one of these instead.
    executor: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: Path
    reservation_retention_secs: int
    worker: WorkerSettings | None = None
    description: str | None = None
    preflight: tuple[str, ...] | None = None
    audience: Audience = Audience()
    default: bool = False  # Takes the briefs that name no service.
    max_in_flight: int = 64
    max_reservations_per_peer: int = 32
    max_prompt_bytes: int = 1024
    max_context_refs: int = 8
    max_tags: int = 8
    max_tag_bytes: int = 64
    reservation_ttl_secs: int = 600
    retention_secs: int = 86400
    timeout_secs: int = 600
    max_output_bytes: int = 1 << 20
    max_attachment_bytes: int = 1 << 30
    max_long_prompt_bytes: int = 4 << 20
    max_memory_bytes: int | None = None
    refund_on_failure: bool = False
    interrupted_as_failed: bool = False  # For requesters older than Net 0.37.

    @property
    def prices(self) -> tuple[Price, ...]:
        return (self.price, *self.other_prices) if self.price else ()


@frozen
class Agent:
    """A market profile whose hires a catalog service carries out."""

    profile: str
    service: str


@frozen(kw_only=True)
class MarketSettings:
    network: str | None = None  # With `asset`. Without them, balances are valueless credits.
    asset: str | None = None
    review_secs: int | None = None
    console: HostPort | None = None  # Always on loopback.
    agents: tuple[Agent, ...] = ()


@frozen(kw_only=True)
class ArtifactSettings:
    max_bytes: int = 32 << 30
    max_bytes_per_peer: int = 8 << 30
    min_free_bytes: int = 256 << 20
    retention_secs: int = 86400


@frozen(kw_only=True)
class Config:
    path: Path  # Of node.toml; absolute.
    identity: Identity
    psk: bytes = field(repr=False)
    listen: HostPort
    advertise: HostPort | None = None
    relay_bytes_per_sec: int = RELAY_BYTES_PER_SEC
    on_unresolved: tuple[str, ...] | None = None
    stop_timeout_secs: int = STOP_TIMEOUT_SECS
    log_level: str = "info"
    read_group: int | None = None  # The id of the group that may read the admin socket.
    metrics_listen: HostPort | None = None
    peers: tuple[Peer, ...] = ()
    unproved: Unproved = "address_or_peer"
    settlement: Literal["mock", "x402"] | None = None
    facilitator: FacilitatorSettings | None = None
    wallet: WalletSettings | None = None
    assets: Assets = Factory(Assets)
    spend: tuple[SpendLimit, ...] = ()
    services: tuple[Service, ...] = ()
    artifacts: ArtifactSettings = ArtifactSettings()
    market: MarketSettings | None = None

    @property
    def directory(self) -> Path:
        return self.path.parent
